"""python -m scripts.benchmarks.operating bursts [RATE] | quiet ml-1m.zip | cost ml-1m.zip | early | clicks"""

import argparse
from importlib import import_module

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=["bursts", "quiet", "cost", "early", "clicks"])
    parser.add_argument("arguments", nargs="*")
    given = parser.parse_args()
    import_module(f"{__package__}.{given.benchmark}").main(*given.arguments)
