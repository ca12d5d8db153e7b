"""Moving tensors between a checkpoint's names and shapes and our parameter tree, in both directions."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import numpy as np
from flax import traverse_util

from tta_jax.models._preprocessing import Preprocessing

PyTree = Any


class Stored(NamedTuple):
    """Where one parameter is kept: these tensors, joined along their first axis and then transposed."""

    names: tuple[str, ...]
    axes: tuple[int, ...] | None = None  # None keeps the order


# Keyed by our path, joined with "/". It may list optional parameters that a model does not have.
Layout = dict[str, Stored]


class Blueprint(NamedTuple):
    """All that a checkpoint's configuration says about its model."""

    module: nn.Module
    layouts: tuple[Layout, ...]  # one for each way in which its library may name the tensors
    preprocessing: Preprocessing
    labels: tuple[str, ...]


def norm(ours: str, theirs: str) -> Layout:
    return {f"{ours}/scale": Stored((f"{theirs}.weight",)), f"{ours}/bias": Stored((f"{theirs}.bias",))}


def dense(ours: str, *theirs: str, axes: tuple[int, ...] = (1, 0)) -> Layout:
    return {
        f"{ours}/kernel": Stored(tuple(f"{name}.weight" for name in theirs), axes),
        f"{ours}/bias": Stored(tuple(f"{name}.bias" for name in theirs)),
    }


def conv(ours: str, theirs: str) -> Layout:
    return dense(ours, theirs, axes=(2, 3, 1, 0))


def vit_block(index: int, *theirs: str) -> Layout:
    ours = f"block_{index}"
    attention_norm, attention_out, mlp_norm, mlp_in, mlp_out, *qkv = theirs
    return {
        **norm(f"{ours}/attention_norm", attention_norm),
        **dense(f"{ours}/qkv", *qkv),
        **dense(f"{ours}/attention_out", attention_out),
        **norm(f"{ours}/mlp_norm", mlp_norm),
        **dense(f"{ours}/mlp_in", mlp_in),
        **dense(f"{ours}/mlp_out", mlp_out),
    }


def downsample(stage: int, theirs: str) -> Layout:
    """The norm and strided convolution that open each ConvNeXt stage but the first."""
    layers = norm(f"stage_{stage}_norm", f"{theirs}.0") | conv(f"stage_{stage}_downsample", f"{theirs}.1")
    return layers if stage else {}


def convnext_block(stage: int, index: int, *theirs: str) -> Layout:
    ours = f"stage_{stage}_block_{index}"
    depthwise, layer_norm, mlp_in, mlp_out, layer_scale = theirs
    return {
        **conv(f"{ours}/depthwise", depthwise),
        **norm(f"{ours}/norm", layer_norm),
        **dense(f"{ours}/mlp_in", mlp_in),
        **dense(f"{ours}/mlp_out", mlp_out),
        f"{ours}/layer_scale": Stored((layer_scale,)),
    }


def prefixed(layout: Layout, prefix: str) -> Layout:
    return {
        path: Stored(tuple(prefix + name for name in names), axes) for path, (names, axes) in layout.items()
    }


def closest(layouts: Sequence[Layout], names: Collection[str]) -> Layout:
    """The layout that finds the most of its tensors among `names`."""
    return max(layouts, key=lambda layout: sum(stored.names[0] in names for stored in layout.values()))


def to_params(tensors: dict[str, np.ndarray], layout: Layout, expected: PyTree) -> PyTree:
    """Builds float32 parameters, taking each tensor out of `tensors` so that memory is not doubled."""
    params = {}
    for path, wanted in traverse_util.flatten_dict(expected, sep="/").items():
        names, axes = layout[path]
        if missing := [name for name in names if name not in tensors]:
            raise ValueError(f"the tensor {missing[0]} is missing")
        value = np.concatenate([tensors.pop(name) for name in names], dtype=np.float32)
        value = value.transpose(axes) if axes else value
        if value.shape != wanted.shape:
            raise ValueError(f"the tensor {names[0]} does not have the shape that config.json implies")
        params[path] = jax.numpy.asarray(value)
    return traverse_util.unflatten_dict(params, sep="/")


def to_tensors(params: PyTree, layout: Layout, types: Mapping[str, np.dtype]) -> dict[str, np.ndarray]:
    """The checkpoint's tensors, each in its stored type unless that would round an adapted value."""
    tensors = {}
    for path, parameter in traverse_util.flatten_dict(params, sep="/").items():
        names, axes = layout[path]
        # XLA transposes several times as fast as NumPy copies a transposed view.
        value = np.asarray(jax.numpy.transpose(parameter, np.argsort(axes).tolist()) if axes else parameter)
        for name, part in zip(names, np.split(value, len(names)), strict=True):
            narrow = part.astype(types[name], copy=False)
            tensors[name] = narrow if narrow is part or np.array_equal(narrow, part) else part
    return tensors
