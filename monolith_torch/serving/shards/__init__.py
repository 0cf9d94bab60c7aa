"""A replica whose rows are spread over several processes."""
