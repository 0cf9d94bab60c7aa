rows: {name: adam}
