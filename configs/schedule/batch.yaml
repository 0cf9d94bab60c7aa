# Train, then score the holdout: the last rows (split: time) or random ones.
kind: batch
split: time
holdout: 0.2
epochs: 1
