"""Tables of rows found by id, and the store that holds them. Nothing here imports torch."""

from monolith_torch.table.memory.cuckoo_map import CuckooMap

__all__ = ["CuckooMap"]
