"""Fused CPU kernels that compute the same as the models' plain PyTorch code."""
