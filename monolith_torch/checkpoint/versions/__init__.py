"""The versions of a run that can be served, and rolling back to one."""
