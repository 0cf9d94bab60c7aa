"""What a run has trained on, so that a resumed one skips it."""
