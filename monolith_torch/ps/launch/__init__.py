"""Starting a cluster's processes, and starting them again."""
