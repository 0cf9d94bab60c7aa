"""Hydra configs. Hydra finds them only in a regular package, hence this file."""
