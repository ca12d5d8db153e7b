"""Training a model, or a receiver's head."""
