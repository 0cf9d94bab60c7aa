# For comparison: the hashing trick. Ids share this many rows.
hashing: hash
buckets: 100000
