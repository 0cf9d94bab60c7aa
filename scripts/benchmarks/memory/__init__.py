"""What tables and replicas cost in memory, what narrow rows cost in AUC, and snapshots in time."""
