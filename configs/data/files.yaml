# Your own CSV, TSV, JSON Lines or Parquet. Name the columns with labels, ids, numbers and timestamp.
kind: files
