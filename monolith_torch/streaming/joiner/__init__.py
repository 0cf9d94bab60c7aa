"""Pairing features with the actions that label them."""
