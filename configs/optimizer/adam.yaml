rows: {name: adam, lr: 0.005}
