"""Keeping a model that has learned from bad data away from the servers."""
