"""The PyTorch contestants. All run eagerly."""
