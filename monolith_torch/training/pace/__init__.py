"""How much a step takes on, and what feeds it: batch sizes, threads and reading ahead."""
