"""A classifier's network as one of our own Flax modules, which are tuned for speed."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any, cast

import flax.linen as nn
import jax
import numpy as np

from _dp_nn.tensor_map import TensorMap, Tensors
from tta_jax._core.parameters import PyTree, Selector
from tta_jax.models import _precision


@dataclasses.dataclass(eq=False)
class FlaxNetwork:
    module: nn.Module
    tensor_map: TensorMap
    params: PyTree
    input_shape: tuple[int, ...]

    def apply(self, params: PyTree, images: jax.Array | np.ndarray) -> jax.Array:
        with _precision.products_for(params):
            return cast(jax.Array, self.module.apply({"params": params}, images))

    def tensors(self, params: PyTree) -> Tensors:
        return self.tensor_map.dump(params)

    def in_precision(self, precision: str) -> PyTree:
        return _precision.cast(self.params, precision)

    def early_norms(self) -> Selector:
        return early_norms(self.params)


def early_norms(params: Mapping[str, Any]) -> Selector:
    """Selects the norms that SAR and DeYO adapt: not the final one, nor the last quarter of blocks."""

    def position(block: str) -> list[int]:
        return [int(number) for number in re.findall(r"\d+", block)]

    blocks = sorted((name for name in params if "block_" in name), key=position)
    frozen = {"final_norm", *blocks[len(blocks) - len(blocks) // 4 :]}
    return lambda path: path[0] not in frozen and len(path) > 1 and path[-2].endswith("norm")
