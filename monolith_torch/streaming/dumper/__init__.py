"""Copying a topic to Parquet files."""
