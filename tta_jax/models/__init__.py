"""Image classifiers in Flax, and their checkpoints."""
