"""Quicker ways to what plain PyTorch computes, for a model on the CPU."""
