"""The memory that a table's rows, map and counts lie in."""
