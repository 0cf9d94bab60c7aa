"""The states of a run that can be served, and going back to one."""
