"""Converting between a checkpoint's tensors and a Flax parameter tree, in both directions."""

import dataclasses
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util

from _dp_io import checkpoints

PyTree = Any
Tensors = dict[str, np.ndarray]


class Entry(NamedTuple):
    """Where a checkpoint keeps one parameter.

    Attributes:
        names: The tensors to concatenate along their first axis. Usually there is one.
        axes: The transposition from the checkpoint's order of axes to the parameter's. None keeps the order.
        stacked: Whether the parameter has a further, leading axis over the blocks of a network, for
            `jax.lax.scan`. The names then hold "{}" in place of the block's number.
    """

    names: tuple[str, ...]
    axes: tuple[int, ...] | None = None
    stacked: bool = False


Entries = dict[str, Entry]  # by the parameter's path, joined with "/"


def norm(ours: str, theirs: str) -> Entries:
    """The entries of our normalisation layer `ours`, which PyTorch stores as the module `theirs`."""
    return {f"{ours}/scale": Entry((f"{theirs}.weight",)), f"{ours}/bias": Entry((f"{theirs}.bias",))}


def dense(ours: str, *theirs: str, axes: tuple[int, ...] = (1, 0)) -> Entries:
    """The entries of a dense layer. Several of `theirs`, such as a query, key and value, become one layer."""
    return {
        f"{ours}/kernel": Entry(tuple(f"{name}.weight" for name in theirs), axes),
        f"{ours}/bias": Entry(tuple(f"{name}.bias" for name in theirs)),
    }


def conv1d(ours: str, theirs: str) -> Entries:
    return dense(ours, theirs, axes=(2, 1, 0))


def conv2d(ours: str, theirs: str) -> Entries:
    return dense(ours, theirs, axes=(2, 3, 1, 0))


def block(ours: str, theirs: str, names: Mapping[str, str]) -> Entries:
    """The entries of a block's norms and dense layers. `names` maps our name for each layer to theirs."""
    entries: Entries = {}
    for layer, name in names.items():
        kind = norm if layer.endswith("norm") else dense
        entries |= kind(f"{ours}/{layer}", f"{theirs}.{name}")
    return entries


def param_shapes(module: nn.Module, *inputs: Any) -> PyTree:
    """The shapes of a module's parameters, for `TensorMap.load`. Nothing is computed."""
    return jax.eval_shape(lambda *inputs: module.init(jax.random.key(0), *inputs), *inputs)["params"]


@dataclasses.dataclass(frozen=True)
class TensorMap:
    """Where a checkpoint keeps each parameter of a network.

    Attributes:
        entries: They may include optional parameters, such as a bias, that the network does not have.
        unused: How the names of the tensors that the network does not need begin. Any other tensor that is
            left over is refused, because it belongs to a variant that the network would compute wrongly.
    """

    entries: Entries
    unused: tuple[str, ...] = ()

    def prefixed(self, prefix: str) -> "TensorMap":
        """The map for a checkpoint that puts `prefix` before every name."""
        entries = {
            path: entry._replace(names=tuple(prefix + name for name in entry.names))
            for path, entry in self.entries.items()
        }
        return TensorMap(entries, tuple(prefix + name for name in self.unused))

    def count_found(self, tensors: Tensors) -> int:
        """How many entries `tensors` has, to choose among the maps of a checkpoint's possible namings."""
        return sum(entry.names[0].format(0) in tensors for entry in self.entries.values())

    def load(self, tensors: Tensors, like: PyTree) -> PyTree:
        """Float32 parameters on the default device, with the structure and the shapes of `like`.

        Each tensor is removed from `tensors` as it is read, so that the model is never in memory twice. The
        unused ones remain. Raises ValueError for a tensor that is missing, misshapen, quantised or left over.
        """
        params = {}
        for path, wanted in traverse_util.flatten_dict(like, sep="/").items():
            names, axes, stacked = self.entries[path]
            if stacked:
                numbered = (_numbered(names, index) for index in range(wanted.shape[0]))
                value = np.stack([_take(tensors, each, axes, wanted.shape[1:]) for each in numbered])
            else:
                value = _take(tensors, names, axes, wanted.shape)
            params[path] = jax.device_put(value).block_until_ready()
        for name in tensors:
            if not name.startswith(self.unused):
                raise ValueError(f"the tensor {name} belongs to a variant that is not supported")
        return traverse_util.unflatten_dict(params, sep="/")

    def dump(self, params: PyTree) -> Tensors:
        """The checkpoint's tensors that hold `params`."""
        tensors: Tensors = {}
        for path, value in traverse_util.flatten_dict(params, sep="/").items():
            names, axes, stacked = self.entries[path]
            if stacked:
                for index, part in enumerate(np.asarray(value)):
                    tensors.update(_split(part, _numbered(names, index), axes))
            else:
                tensors.update(_split(value, names, axes))
        return tensors


def _numbered(names: tuple[str, ...], index: int) -> tuple[str, ...]:
    return tuple(name.format(index) for name in names)


def _take(
    tensors: Tensors, names: tuple[str, ...], axes: tuple[int, ...] | None, shape: tuple[int, ...]
) -> np.ndarray:
    """Removes `names` from `tensors`, and makes of them one float32 array of this shape."""
    expected = tuple(shape[axis] for axis in np.argsort(axes)) if axes else shape
    if len(names) > 1:
        expected = (expected[0] // len(names), *expected[1:])
    parts = []
    for name in names:
        if name not in tensors:
            raise ValueError(f"the tensor {name} is missing")
        part = tensors.pop(name)
        if part.shape != expected:
            raise ValueError(f"the tensor {name} has shape {part.shape}, but the settings imply {expected}")
        if not jnp.issubdtype(part.dtype, np.floating):
            raise ValueError(f"the tensor {name} is {part.dtype}; quantised weights are not supported")
        parts.append(part.astype(np.float32, copy=False))
    value = np.concatenate(parts) if len(parts) > 1 else parts[0]
    return value.transpose(axes) if axes else value


def _split(
    value: Any, names: tuple[str, ...], axes: tuple[int, ...] | None
) -> Iterable[tuple[str, np.ndarray]]:
    """Undoes `_take`."""
    if axes:  # before the conversion to NumPy, since XLA transposes several times as fast
        value = value.transpose(np.argsort(axes).tolist())
    return zip(names, np.split(np.asarray(value), len(names)), strict=True)


def write_variables(path: Path, variables: PyTree) -> None:
    """Writes Flax variables as safetensors, each under its own path."""
    checkpoints.write_tensors(path, traverse_util.flatten_dict(variables, sep="/"))


def read_variables(path: Path, like: PyTree) -> PyTree:
    """What `write_variables` wrote. It must be finite, and have exactly the names and shapes of `like`."""
    tensors, _ = checkpoints.read_tensors(path)
    same_names = TensorMap({name: Entry((name,)) for name in traverse_util.flatten_dict(like, sep="/")})
    try:
        return same_names.load(tensors, like)
    except ValueError as error:
        raise ValueError(f"{path} is damaged or from another model: {error}") from error
