# The rule's own rate, since a preset's is for Adagrad.
rows: {name: adam, lr: null}
