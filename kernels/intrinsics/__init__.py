"""What Numba lacks, written in LLVM's terms."""
