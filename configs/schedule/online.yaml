# @package _global_
# All of data.path, if there is one, and then the topic schedule.stream.
schedule:
  kind: online
snapshot_every: 1m
sync_every: 1s
dense_sync_every: 10s
