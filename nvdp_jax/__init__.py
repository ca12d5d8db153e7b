"""Private embeddings: release texts, speech or any vectors, with a local differential privacy certificate."""

import lazy_loader

# The public names are listed in `__init__.pyi`. Each is imported on first use, so `--help` needs no JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
