"""A module for each command, with its config and a `run`."""
