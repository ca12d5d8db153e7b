"""Private test-time adaptation of a deployed classifier (DP-TTA, arXiv 2606.01908)."""

import lazy_loader

# The public names are listed in `__init__.pyi`. Each is imported on first use, so `--help` needs no JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
