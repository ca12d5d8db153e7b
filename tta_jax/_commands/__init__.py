"""What the `dp-tta` commands do, as functions."""
