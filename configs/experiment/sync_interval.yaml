# @package _global_
# Every variant is scored on the same 100 slices, since a mean of AUCs depends on how the stream is cut.
defaults:
  - override /schedule: replay
title: Sync interval
schedule: {slices: 100}
protocol: {name: sync, rows_every: null, dense_every: null}
variants:
  frozen: ""
  10 syncs: protocol.rows_every=10 protocol.dense_every=10
  50 syncs: protocol.rows_every=2 protocol.dense_every=2
  100 syncs: protocol.rows_every=1 protocol.dense_every=1
