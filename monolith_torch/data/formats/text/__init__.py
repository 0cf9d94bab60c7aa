"""CSV, TSV and JSON Lines, which DuckDB parses from a plain copy."""
