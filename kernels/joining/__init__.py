"""What the join of files does for a whole column, with the results of Python's own functions."""
