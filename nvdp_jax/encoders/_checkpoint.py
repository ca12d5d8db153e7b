"""Conversion between Hugging Face checkpoints and our networks, driven by a table for each architecture."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import traverse_util

from _dp_io import checkpoints, checks, files
from nvdp_jax.encoders._transformer import Network

CONFIG = "config.json"

_OLD_ENDINGS = {
    ".gamma": ".weight",
    ".beta": ".bias",
    ".weight_g": ".parametrizations.weight.original0",
    ".weight_v": ".parametrizations.weight.original1",
}


class Tensor(NamedTuple):
    theirs: str  # with {} for a block's number, if ours stacks those of all blocks
    ours: str
    shape: tuple[int, ...]  # theirs

    @property
    def stacked(self) -> bool:
        return "{}" in self.theirs

    def convert(self, value: np.ndarray) -> np.ndarray:
        """Either direction: Flax orders the axes of dense and convolution kernels in reverse."""
        return value if self.ours.endswith("/embedding") else value.T


def norm(theirs: str, ours: str, width: int) -> Iterator[Tensor]:
    yield Tensor(f"{theirs}.weight", f"{ours}/scale", (width,))
    yield Tensor(f"{theirs}.bias", f"{ours}/bias", (width,))


def linear(theirs: str, ours: str, shape: tuple[int, ...], *, bias: bool = True) -> Iterator[Tensor]:
    yield Tensor(f"{theirs}.weight", f"{ours}/kernel", shape)
    if bias:
        yield Tensor(f"{theirs}.bias", f"{ours}/bias", shape[:1])


def blocks(network: Network, prefix: str, names: Mapping[str, str]) -> Iterator[Tensor]:
    """The tensors of every `Block`. `names` gives their name for each of its layers."""
    width, inner = network.hidden_size, network.intermediate_size
    shapes = {"mlp_in": (inner, width), "mlp_out": (width, inner)}
    for layer, name in names.items():
        theirs, ours = f"{prefix}.{{}}.{name}", f"blocks/{layer}"
        if layer.endswith("norm"):
            yield from norm(theirs, ours, width)
        else:
            yield from linear(theirs, ours, shapes.get(layer, (width, width)))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Layout:
    """How one architecture is stored."""

    model_type: str
    network: type[Network]
    tensors: Callable[[Any], Iterator[Tensor]]
    implemented: Mapping[str, Any]  # settings whose other values would load and give wrong states
    written: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # settings for transformers alone

    def read_network(self, stored: Mapping[str, Any], *, name: str) -> Network:
        """The network that a `config.json` describes. Anything that we do not compute is refused."""
        for key, value in self.implemented.items():
            if stored.get(key, value) != value:
                raise ValueError(f"encoder '{name}' has {key} {stored[key]!r}; only {value!r} is supported")
        try:
            fields = dataclasses.fields(self.network)
            return self.network(**{field.name: _setting(field, stored) for field in fields})
        except ValueError as error:
            raise ValueError(f"in the {CONFIG} of encoder '{name}', {error}") from error

    def read_params(self, folder: Path, network: Network) -> Any:
        """The parameters in `folder`. Task heads are ignored; a missing or misshapen tensor is an error."""
        stored = {self._current(name): value for name, value in checkpoints.read_weights(folder)[0].items()}

        def take(tensor: Tensor, block: int = 0) -> np.ndarray:
            if (name := tensor.theirs.format(block)) not in stored:
                raise ValueError(f"{folder} lacks the tensor {name}")
            value = stored.pop(name)  # so that the model is never in memory twice
            if value.shape != tensor.shape:
                raise ValueError(f"{name} in {folder} has shape {value.shape}; {CONFIG} says {tensor.shape}")
            if not jax.dtypes.issubdtype(value.dtype, np.floating):
                raise ValueError(f"{name} in {folder} is {value.dtype}; quantised weights are not supported")
            return np.asarray(tensor.convert(value), np.float32, order="C")

        flat, depth = {}, network.num_hidden_layers
        for tensor in self.tensors(network):
            value = np.stack([take(tensor, i) for i in range(depth)]) if tensor.stacked else take(tensor)
            flat[tensor.ours] = jax.device_put(value).block_until_ready()
        return traverse_util.unflatten_dict(flat, sep="/")

    def write(self, folder: Path, network: Network, params: Any) -> None:
        """Writes a checkpoint. The source's `config.json` is not copied, because it can hold a path."""
        settings = {**self.implemented, **self.written, **dataclasses.asdict(network)}
        files.write_json(folder / CONFIG, {"model_type": self.model_type, **settings})
        flat, tensors = traverse_util.flatten_dict(params, sep="/"), {}
        for tensor in self.tensors(network):
            value = np.asarray(flat[tensor.ours], np.float32)
            for block, part in enumerate(value if tensor.stacked else [value]):
                tensors[tensor.theirs.format(block)] = tensor.convert(part)
        checkpoints.write_tensors(folder / checkpoints.WEIGHTS, tensors, {"format": "pt"})

    def _current(self, name: str) -> str:
        for old, new in _OLD_ENDINGS.items():
            if name.endswith(old):
                name = name.removesuffix(old) + new
        return name.removeprefix(f"{self.model_type}.")


def _setting(field: dataclasses.Field[Any], stored: Mapping[str, Any]) -> Any:
    name = field.name
    value = stored.get(name, None if field.default is dataclasses.MISSING else field.default)
    if field.type is int:
        return checks.integer(name, value, least=0 if name.endswith("_id") else 1)
    if field.type is float:
        return checks.positive(name, value)
    if field.type == tuple[int, ...] and isinstance(value, list) and value:
        return tuple(checks.integer(name, entry) for entry in value)
    if type(value) is not field.type:
        raise ValueError(f"{name} cannot be {value!r}")
    return value
