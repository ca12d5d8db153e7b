"""Pretrained encoders in Flax. Users name a checkpoint in `nvdp_jax.train`; new ones go in `_registry.py`."""

__all__: list[str] = []
