"""The join as a Flink job. It runs in PyFlink's environment, so it imports nothing else of this package."""
