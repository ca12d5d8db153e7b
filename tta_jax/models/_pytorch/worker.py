"""Exporting a checkpoint's classifier in a process of its own.

The process gets the configuration and the tensors' shapes, and never the weights.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from _dp_nn.graphs import export, export_process
from _dp_nn.graphs.markers import Markers
from tta_jax.models._pytorch import libraries


def run(request: Mapping[str, Any]) -> bytes:
    """The serialised export. `request` holds the arguments of `_export`."""
    return export_process.run(__name__, request)


def _export(
    config: dict[str, Any], shapes: dict[str, list[int]], integers: list[str], input_shape: list[int]
) -> bytes:
    markers = Markers(shapes, integers)
    module = libraries.build(config, markers.tensors())
    model = export.export(module, {"pixel_values": np.zeros((1, *input_shape), np.float32)}, field="logits")
    markers.connect(model, module)
    return bytes(model.SerializeToString())


if __name__ == "__main__":
    export_process.serve(_export)
