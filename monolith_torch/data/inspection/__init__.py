"""Summarising a file's columns and guessing their roles, for the `inspect` command."""
