# @package _global_
# Every variant is scored on the same 100 slices, since a mean of AUCs depends on how the stream is cut.
defaults:
  - override /schedule: replay
title: Sync interval
schedule: {slices: 100}
protocol: {name: sync, rows_every: null, dense_every: "${.rows_every}"}
variants:
  frozen: ""
  10 syncs: protocol.rows_every=10
  50 syncs: protocol.rows_every=2
  100 syncs: protocol.rows_every=1
