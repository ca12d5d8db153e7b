"""Privacy accounting: noise multiplier to epsilon and back. Never imports JAX."""

from accounting._gaussian import epsilon, noise_multiplier

__all__ = ["epsilon", "noise_multiplier"]
