"""The jobs between what users do and what the model learns. None of them imports torch."""

from monolith_torch.streaming.dumper import DumpCounts, dump
from monolith_torch.streaming.joiner import join
from monolith_torch.streaming.simulator import SimulateCounts, simulate
from monolith_torch.streaming.window import JoinCounts

__all__ = ["DumpCounts", "JoinCounts", "SimulateCounts", "dump", "join", "simulate"]
