"""Pretrained encoders in Flax. Internal: users name a checkpoint in `nvdp_jax.train`."""

__all__: list[str] = []
