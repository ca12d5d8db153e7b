"""A module of transformers, built from settings and tensors. No code of the checkpoint's own runs."""

from collections.abc import Mapping
from typing import Any

from _dp_nn.graphs import export


def build(kind: Any, settings: Any, tensors: Mapping[str, Any]) -> tuple[Any, list[str]]:
    """A float32 module of the class `kind`, and the names of the tensors that it has no place for."""
    module, report = kind.from_pretrained(
        None,
        config=settings,
        state_dict=dict(tensors),
        dtype=export.require("torch").float32,
        attn_implementation="eager",  # a configuration could name a kernel to download
        ignore_mismatched_sizes=True,  # so that the report names them
        output_loading_info=True,
    )
    for name, stored, implied in sorted(report["mismatched_keys"]):
        raise ValueError(
            f"the tensor {name} has shape {tuple(stored)}, but the settings imply {tuple(implied)}"
        )
    return module, list(report["unexpected_keys"])
