"""Choosing the parameters that adapt, in any pytree, and putting them back."""

import collections
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dp_jax._shared import widen
from tta_jax._core.named_tensors import NamedTensors

PyTree = Any
Path = tuple[str, ...]
Shape = tuple[int, ...]
Selector = Callable[[Path], bool]
Adapted = dict[str, jax.Array]

_AFFINE = {"scale", "bias", "offset", "gamma", "beta", "weight"}
_STORED_VARIANCES = {"running_var", "moving_variance", "var"}
_BESIDE_A_GAIN = {"bias", "beta", *_STORED_VARIANCES}
_NORM_NAME = re.compile(r"norm|(^|[^a-z])(ln|bn|gn)([^a-z]|$)", re.IGNORECASE)
_LAYER_SCALE = re.compile(r"layer_?scale", re.IGNORECASE)


def _path(keys: Sequence[Any]) -> Path:
    if keys and keys[-1] == jax.tree_util.GetAttrKey("value"):  # NNX boxes each array in a Variable
        keys = keys[:-1]
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in keys)


def _layer_and_role(path: Path) -> tuple[Path, str]:
    """Splits off a parameter's own name, also from a flat dictionary's "layer1.0.bn1.weight"."""
    *prefix, role = re.split(r"[./]", "".join(path[-1:]))
    return (*path[:-1], *prefix), role


def _normalisation_paths(params: PyTree) -> set[Path]:
    """The scales and biases of normalisation layers."""
    if isinstance(params, NamedTensors):
        return {(name,) for name in params.roles.adapted_by_default}
    layers: dict[Path, dict[str, Shape]] = collections.defaultdict(dict)
    affine = collections.defaultdict(set)
    for keys, leaf in jax.tree.leaves_with_path(params):
        layer, role = _layer_and_role(_path(keys))
        layers[layer][role] = np.shape(leaf)
        if role in _AFFINE:
            affine[layer].add(_path(keys))
    return {path for layer, shapes in layers.items() if _normalises(layer, shapes) for path in affine[layer]}


def _normalises(layer: Path, shapes: Mapping[str, Shape]) -> bool:
    """Knows a normalisation layer by its name, or by the names and shapes of its parameters."""
    name = "".join(layer[-1:]).rpartition("/")[2]
    if shapes.keys() & {"kernel", "w"} or _LAYER_SCALE.search(name):
        return False
    if shapes.keys() & {"scale", "offset"} or _NORM_NAME.search(name):
        return True
    # A vector of weights with nothing of its shape beside it may be a PReLU's slopes or a layer scale.
    gain = shapes.get("weight", shapes.get("gamma", ()))
    return len(gain) == 1 and any(shapes.get(role) == gain for role in _BESIDE_A_GAIN)


def has_batch_norm(params: PyTree) -> bool:
    """Whether the model normalises by stored statistics, or did until an exporter folded them away."""
    if isinstance(params, NamedTensors):
        return params.roles.has_batch_norm
    paths = (_path(keys) for keys, _ in jax.tree.leaves_with_path(params))
    return any(_layer_and_role(path)[1] in _STORED_VARIANCES for path in paths)


def _is_bias(path: Path) -> bool:
    return _layer_and_role(path)[1] in {"bias", "b"}


def paths_of(params: PyTree, adapted: Adapted) -> list[Path]:
    """The paths of the adapted parameters, in the order of the leaves of `params`."""
    leaves = jax.tree.leaves_with_path(params)
    return [_path(keys) for keys, _ in leaves if jax.tree_util.keystr(keys) in adapted]


def by_name(params: PyTree) -> dict[str, jax.Array]:
    return {jax.tree_util.keystr(keys): leaf for keys, leaf in jax.tree.leaves_with_path(params)}


def select(params: PyTree, trainable: Selector | None, *, or_biases: bool = False) -> Adapted:
    """The chosen parameters by name, in float32 or wider so that small steps are not rounded away."""
    leaves = jax.tree.leaves_with_path(params)
    norms = _normalisation_paths(params)
    chosen = trainable or (_is_bias if or_biases and not norms else norms.__contains__)
    # A copy, so that a caller may donate the state without losing the source model.
    adapted = {jax.tree_util.keystr(keys): widen(leaf).copy() for keys, leaf in leaves if chosen(_path(keys))}
    if not adapted:
        examples = [_path(keys) for keys, _ in leaves[:3]]
        found = "trainable selects no parameter" if trainable else "the model has no normalisation layer"
        raise ValueError(
            f"{found}; give --trainable, or in Python pass trainable=, a function that accepts some paths, "
            f"such as {examples}"
        )
    return adapted


def head_bias(params: PyTree, classes: int) -> Adapted:
    """The bias of the one dense layer with an output for each class; empty if none or several have."""
    leaves = {_path(keys): (keys, leaf) for keys, leaf in jax.tree.leaves_with_path(params)}
    biases: set[Path]
    if isinstance(params, NamedTensors):
        biases = {path for path in leaves if path == (params.roles.head_bias,)}
    else:
        matrices = {_layer_and_role(path)[0] for path, (_, leaf) in leaves.items() if jnp.ndim(leaf) == 2}
        biases = {path for path in leaves if _is_bias(path) and _layer_and_role(path)[0] in matrices}
    shapes = {(classes,), (1,)} if classes == 2 else {(classes,)}
    found = {
        jax.tree_util.keystr(keys): widen(leaf).copy()
        for keys, leaf in map(leaves.__getitem__, biases)
        if jnp.shape(leaf) in shapes
    }
    return found if len(found) == 1 else {}


def merge(params: PyTree, adapted: Adapted) -> PyTree:
    """`params` with the adapted values in place, in its own types."""
    if unknown := adapted.keys() - by_name(params).keys():
        raise ValueError(f"params has no {min(unknown)}; pass the tree that was given to init")

    def pick(keys: Sequence[Any], leaf: jax.Array) -> jax.Array:
        name = jax.tree_util.keystr(tuple(keys))
        return adapted[name].astype(jnp.result_type(leaf)) if name in adapted else leaf

    return jax.tree.map_with_path(pick, params)
