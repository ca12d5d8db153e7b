"""Image classifiers in Flax, and their checkpoints. `_registry.py` says how to add one."""
