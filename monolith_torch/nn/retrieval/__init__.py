"""What a retrieval model keeps beside its weights: its items, their frequencies, and a pool of negatives."""
