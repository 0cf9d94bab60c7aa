# @package _global_
# One pass in time order, scored on the last fifth.
title: Models
variants:
  logistic regression: model=lr
  Wide&Deep: model=wide_deep
  DeepFM: model=deepfm
  DCNv2: model=dcn
  DLRM: model=dlrm
  multi-tower: model=multi_tower
