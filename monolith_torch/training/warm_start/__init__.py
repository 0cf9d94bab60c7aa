"""Beginning a run from another whose features differ. docs/retraining.md says what carries over."""
