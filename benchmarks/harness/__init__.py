"""What several benchmarks share: options, runs, cached results and tables."""
