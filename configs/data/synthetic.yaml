# A seeded synthetic click stream.
kind: synthetic
rows: 500000
days: 14
seed: 0
