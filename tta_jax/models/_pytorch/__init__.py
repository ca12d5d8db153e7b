"""Classifiers that PyTorch defines, which run as the graphs that it exports."""
