"""Reading many of a topic's records at once: first their values, and then the fields of those."""
