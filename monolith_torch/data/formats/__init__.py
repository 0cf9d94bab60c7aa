"""Reading and writing users' files: CSV, TSV, JSON Lines, Parquet, and the folders that hold them."""
