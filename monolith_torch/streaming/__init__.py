"""The jobs that turn logs of requests and actions into training data. None of them imports PyTorch."""

from monolith_torch.streaming.dumper.job import DumpCounts, dump
from monolith_torch.streaming.joiner.job import join
from monolith_torch.streaming.joiner.spec import JoinCounts
from monolith_torch.streaming.simulator import SimulateCounts, simulate

__all__ = ["DumpCounts", "JoinCounts", "SimulateCounts", "dump", "join", "simulate"]
