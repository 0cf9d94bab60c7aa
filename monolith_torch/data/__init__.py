"""Data sets: MovieLens, Criteo, your own files and frames, and a synthetic click stream."""

from monolith_torch.data.dataset import Dataset
from monolith_torch.data.datasets.criteo import criteo
from monolith_torch.data.datasets.movielens import movielens
from monolith_torch.data.datasets.synthetic import World, synthetic
from monolith_torch.data.user_data import files, frame

__all__ = ["Dataset", "World", "criteo", "files", "frame", "movielens", "synthetic"]
