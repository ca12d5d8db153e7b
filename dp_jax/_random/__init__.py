"""Cryptographic randomness, under `jit` and on the host."""
