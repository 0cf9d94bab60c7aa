"""The jobs between what users do and what the model learns. None of them imports torch."""

from monolith_torch.streaming.dumper.job import DumpCounts, dump
from monolith_torch.streaming.joiner.job import join
from monolith_torch.streaming.joiner.window import JoinCounts
from monolith_torch.streaming.simulator import SimulateCounts, simulate

__all__ = ["DumpCounts", "JoinCounts", "SimulateCounts", "dump", "join", "simulate"]
