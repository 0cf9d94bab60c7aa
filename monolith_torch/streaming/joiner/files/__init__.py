"""The join over files, a column at a time. It gives what `WindowJoin` gives for the same records."""
