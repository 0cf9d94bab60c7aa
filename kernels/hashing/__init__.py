"""Hashes that saved models depend on, so none of them ever changes."""
