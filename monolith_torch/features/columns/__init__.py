"""Reading raw columns of any type as ids, numbers and times."""
