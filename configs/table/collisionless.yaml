# A row for every id.
hashing: null
