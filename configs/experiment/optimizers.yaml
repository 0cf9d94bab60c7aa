# @package _global_
# Each row optimizer at its defaults: one pass in time order, scored on the last fifth.
title: Row optimizers
variants:
  Adagrad: optimizer=adagrad
  row-wise Adagrad: optimizer=rowwise_adagrad
  Adam: optimizer=adam
  FTRL: optimizer=ftrl
  SGD: optimizer=sgd
