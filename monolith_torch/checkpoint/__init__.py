"""A run as it is stored: snapshots, deltas, and their folder. docs/formats.md has the format."""
