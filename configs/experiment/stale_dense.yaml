# @package _global_
# Rows are synced after every slice. On Criteo, 50 slices are a day, the paper's interval for dense weights.
defaults:
  - override /schedule: replay
title: Stale dense weights
schedule: {slices: 100}
protocol: {name: sync, rows_every: 1, dense_every: null}
variants:
  dense every slice: protocol.dense_every=1
  dense every 10: protocol.dense_every=10
  dense every 50: protocol.dense_every=50
  dense never: ""
