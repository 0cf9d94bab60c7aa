# The rule's own rate, since a preset's is for Adagrad.
rows: {name: ftrl, lr: null}
