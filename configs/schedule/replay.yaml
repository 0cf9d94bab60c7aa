# The paper's simulated online training: the first 5/7, then each slice scored and only then trained on.
kind: replay
slices: 100
