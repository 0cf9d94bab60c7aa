# @package _global_
# The protocol of the DCN-V2 paper on MovieLens 1M: no ratings of 3, six ids, and a random 80/10/10.
defaults:
  - override /data: movielens
  - _self_
title: Clicks
data:
  drop_ratings: [3]
  side_features: [gender, age, occupation, zip]
schedule:
  split: random
  validation: 0.1
  holdout: 0.1
  epochs: 30
  patience: 2
variants:
  DCNv2: model=dcn
  DeepFM: model=deepfm
  DLRM: model=dlrm
