# @package _global_
# Chosen along with data=criteo. It suits samples; on the full 45M rows, raise batch_size for speed.
batch_size: 128
optimizer:
  rows: {lr: 0.02}
  dense: {lr: 0.005}
