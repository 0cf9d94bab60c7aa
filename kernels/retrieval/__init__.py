"""Kernels for catalogues and their search."""
