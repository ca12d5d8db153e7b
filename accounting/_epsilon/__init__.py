"""The maths from noise to epsilon and back, and of composing costs."""
