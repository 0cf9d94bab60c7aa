"""The data sets that have a reader of their own."""
