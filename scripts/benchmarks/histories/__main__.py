"""python -m scripts.benchmarks.histories din ml-1m.zip | next_item ml-1m.zip | building"""

import argparse
from importlib import import_module

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=["din", "next_item", "building"])
    parser.add_argument("arguments", nargs="*")
    given = parser.parse_args()
    import_module(f"{__package__}.{given.benchmark}").main(*given.arguments)
