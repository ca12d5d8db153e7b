"""The Gaussian mechanism: its settings, its optax transforms and the secrets in their state."""
