"""Searching a retrieval model's catalogue, for recommendations and for metrics."""
