rows: {name: sgd}
