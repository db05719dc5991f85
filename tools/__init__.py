"""Scripts that maintain the repository, and the benchmarks."""
