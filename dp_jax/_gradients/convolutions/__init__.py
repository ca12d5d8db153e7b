"""Convolutions, rewritten so that per-example work runs them quickly on a CPU."""
