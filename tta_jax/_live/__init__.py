"""Adaptation inside a service, as images arrive."""
