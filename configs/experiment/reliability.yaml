# @package _global_
# A server is killed half way through the stream, and its successor returns to the snapshot of the history.
defaults:
  - override /schedule: replay
title: A server returns to an old snapshot
schedule: {slices: 100}
protocol: {name: failure, servers: null}
variants:
  no failure: ""
  1 server of 8: protocol.servers=8
  1 server of 2: protocol.servers=2
