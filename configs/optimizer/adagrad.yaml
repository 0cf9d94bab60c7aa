rows: {name: adagrad}
