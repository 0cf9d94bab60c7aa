"""Kafka, HDFS and an S3 server on this machine, for tests, benchmarks and trying things out."""
