defaults:
  - encode_keys
  - data: files
  - _self_
