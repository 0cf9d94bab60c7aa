defaults:
  - experiment_keys
  - data: files
  - model: deepfm
  - table: collisionless
  - optimizer: adagrad
  - schedule: batch
  - experiment: null
  - _self_
