"""The data sets that the benchmarks read."""
