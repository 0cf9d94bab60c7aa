"""A copy of a run's model that follows its deltas."""
