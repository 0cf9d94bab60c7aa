# @package _global_
# Every model with each kind of feature. Criteo has no side tables, and its columns have no known meaning:
# the crosses are of columns with few values, and the statistics of columns with many.
defaults:
  - models
  - override /data: criteo
  - _self_
title: Features
batch_size: null
columns:
  ids and counts: ""
  + crosses: >-
    data.ids=[{kind:cross,of:[C6,C17]},{kind:cross,of:[C14,C17]},{kind:cross,of:[C14,C23]},{kind:cross,of:[C2,C17]}]
  + statistics: >-
    data.statistics=[{name:C7_rate,kind:rate,key:C7},{name:C11_rate,kind:rate,key:C11},{name:C15_rate,kind:rate,key:C15},{name:C18_rate,kind:rate,key:C18}]
