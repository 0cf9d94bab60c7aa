"""Which rows have changed, and writing them out while training goes on."""
