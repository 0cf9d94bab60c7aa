"""Features of what came before an example: histories and statistics."""
