rows: {name: ftrl}
