"""python -m scripts.benchmarks.retrieval top_10 ml-1m.zip | stream | freshness | search"""

import argparse
from importlib import import_module

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("benchmark", choices=["top_10", "stream", "freshness", "search"])
parser.add_argument("arguments", nargs="*")
given = parser.parse_args()
import_module(f"{__package__}.{given.benchmark}").main(*given.arguments)
