# @package _global_
# Every model with each kind of feature. The side features are those of ml-1m and ml-100k.
defaults:
  - models
  - override /data: movielens
  - _self_
title: Features
columns:
  ids: ""
  + side features: data.side_features=true
  + side features, crosses: >-
    data.side_features=true
    data.ids=[{kind:cross,of:[user_id,genres]},{kind:cross,of:[age,movie_id]},{kind:cross,of:[gender,movie_id]}]
  + statistics: >-
    data.statistics=[{name:user_rate,kind:rate,key:user_id},{name:movie_rate,kind:rate,key:movie_id},{name:movie_count,kind:count,key:movie_id}]
