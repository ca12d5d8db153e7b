"""Estimates in closed form, in NumPy: projections, linear heads and class shares."""
