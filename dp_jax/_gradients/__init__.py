"""Per-example gradients: computed apart, clipped and summed."""
