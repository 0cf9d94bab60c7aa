# Gradients are means over a batch, so a row's own is small.
rows: {name: sgd, lr: 2.0}
