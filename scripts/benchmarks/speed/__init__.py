"""The speed of the project beside its peers. Run it as `python -m scripts.benchmarks.speed`."""
