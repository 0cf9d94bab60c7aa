"""The commands that write, join and copy streams."""
