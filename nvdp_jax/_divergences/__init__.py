"""Rényi divergences between posteriors, and empirical figures from them."""
