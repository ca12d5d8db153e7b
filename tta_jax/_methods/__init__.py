"""Adaptation methods: their losses, the published ones, and their forms with and without privacy."""
