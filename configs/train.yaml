# Later entries win. The keys and their defaults are those of `TrainConfig` in cli/commands/train.py.
defaults:
  - train_keys
  - data: files
  - model: deepfm
  - table: collisionless
  - optimizer: adagrad
  - schedule: batch
  - cluster: none
  - _self_
