rows: {name: ftrl, lr: 0.1, beta: 0.01}
