"""The throughput of training: batch sizes, threads and prefetching."""
