defaults:
  - simulate_keys
  - data: files
  - _self_
