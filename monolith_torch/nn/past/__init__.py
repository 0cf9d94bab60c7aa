"""What is known about each key: the one stage behind histories and statistics."""
