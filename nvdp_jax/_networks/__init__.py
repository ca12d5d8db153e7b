"""The Flax modules between an encoder's states and a prediction."""
