"""The sections of a config that are more than a list of options."""
