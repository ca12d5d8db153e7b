"""What describes one kind of classifier, and one checkpoint of that kind."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import flax.linen as nn

from _dp_nn.tensor_map import TensorMap
from tta_jax.models._preprocessing import Preprocessing

Config = Mapping[str, Any]


class OtherVariant(Exception):
    """The configuration selects a variant that our own module does not compute, so it must be exported."""


class Blueprint(NamedTuple):
    """All that a checkpoint's configuration says about its model."""

    module: nn.Module
    tensor_maps: tuple[TensorMap, ...]  # one for each way in which its library may name the tensors
    preprocessing: Preprocessing
    labels: tuple[str, ...]


class Architecture(NamedTuple):
    """One kind of classifier. `_registry.py` lists them.

    Attributes:
        model_type: The name in the `config.json` that transformers saves.
        from_transformers: Reads that `config.json`, given also the checkpoint's folder.
        from_timm: Reads the `config.json` that timm saves, or gives None if it names another architecture.
    """

    model_type: str
    from_transformers: Callable[[Config, Path], Blueprint]
    from_timm: Callable[[Config], Blueprint | None]
