rows: {name: rowwise_adagrad}
