"""The join over Kafka topics, shared among joiners."""
