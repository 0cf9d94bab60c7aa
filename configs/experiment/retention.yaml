# @package _global_
# Rows kept and online AUC, by admission threshold and by expiry time. The data needs timestamps.
defaults:
  - override /schedule: replay
title: Admission and expiry
variants:
  keep all: ""
  min_count=2: table.min_count=2
  min_count=5: table.min_count=5
  min_count=20: table.min_count=20
  expire_after=180d: table.expire_after=180d
  expire_after=30d: table.expire_after=30d
  expire_after=7d: table.expire_after=7d
  expire_after=1d: table.expire_after=1d
