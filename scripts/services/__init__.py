"""A Kafka broker and a real HDFS on this machine, for tests, benchmarks and trying things out."""
