"""What features need from the data before they can run: side tables, quantiles, and the types of columns."""
