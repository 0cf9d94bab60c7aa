# For comparison: the quotient-remainder trick. An id is the sum of two rows.
hashing: qr
buckets: 1000
