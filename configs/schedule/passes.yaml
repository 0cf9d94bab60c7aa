# @package _global_
# Any list of batch and online passes: [{path: day1.csv, epochs: 2}, {stream: "kafka://host/topic", drain: true}]
defaults:
  - online
schedule:
  kind: passes
