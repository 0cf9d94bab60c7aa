"""Data sets: MovieLens, Criteo, your own files and frames, and a synthetic click stream."""

from monolith_torch.data.criteo_files import criteo
from monolith_torch.data.dataset import Dataset
from monolith_torch.data.movielens_files import movielens
from monolith_torch.data.synthetic_stream import World, synthetic
from monolith_torch.data.user_data import files, frame

__all__ = ["Dataset", "World", "criteo", "files", "frame", "movielens", "synthetic"]
