"""What describes one kind of encoder, and how its Hugging Face checkpoint is read and written."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar

import jax
import numpy as np

from _dp_io import checkpoints, checks, files
from _dp_io.checkpoints import CONFIG
from _dp_nn import tensor_map
from _dp_nn.tensor_map import Entries, TensorMap
from nvdp_jax.encoders._inputs import Reader, ReaderOptions
from nvdp_jax.encoders._transformer import Transformer

# Older versions of transformers and PyTorch ended some tensors' names differently.
_OLD_ENDINGS = {
    ".gamma": ".weight",
    ".beta": ".bias",
    ".weight_g": ".parametrizations.weight.original0",
    ".weight_v": ".parametrizations.weight.original1",
}
_param_shapes = functools.cache(Transformer.param_shapes)  # tracing takes longer than reading a small model


@dataclasses.dataclass(frozen=True, kw_only=True)
class Architecture:
    """One kind of encoder. `_registry.py` lists them.

    Attributes:
        model_type: Its name in `config.json`.
        audio: Whether its input is the path of a clip, and not text.
        network: Its class. Each field is read from the setting of that name in `config.json`.
        entries: Given a network, where the checkpoint keeps each of its parameters.
        reader: Given a network and the options, loads what turns a table's cells into its inputs.
        required_settings: Settings for which only this value is implemented. A checkpoint with another
            would load and give wrong states, so it is refused.
        extra_settings: Settings that a written copy needs only so that transformers can load it.
    """

    model_type: str
    audio: bool
    network: type[Transformer]
    entries: Callable[[Any], Entries]
    reader: Callable[[Any, ReaderOptions], Reader]
    required_settings: Mapping[str, Any]
    extra_settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    tunable: ClassVar[bool] = True  # whether it can be fine-tuned

    def read_network(self, config: Mapping[str, Any], *, name: str) -> Transformer:
        """The network that a `config.json` describes. Anything that we do not compute is refused."""
        for key, value in self.required_settings.items():
            if config.get(key, value) != value:
                raise ValueError(f"encoder '{name}' has {key} {config[key]!r}; only {value!r} is supported")
        try:
            fields = dataclasses.fields(self.network)
            return self.network(**{field.name: _setting(field, config) for field in fields})
        except ValueError as error:
            raise ValueError(f"in the {CONFIG} of encoder '{name}', {error}") from error

    def read_params(self, folder: Path, network: Transformer) -> Any:
        tensors = {self._current_name(name): t for name, t in checkpoints.read_weights(folder)[0].items()}
        try:
            return self._tensor_map(network).load(tensors, _param_shapes(network))
        except ValueError as error:
            raise ValueError(f"cannot load the encoder in {folder}: {error}") from error

    def write(self, folder: Path, network: Any, params: Any) -> None:
        """Writes a checkpoint. The source's `config.json` is not copied, because it can hold a path."""
        settings = {**self.required_settings, **self.extra_settings, **dataclasses.asdict(network)}
        files.write_json(folder / CONFIG, {"model_type": self.model_type, **settings})
        on_host = jax.tree.map(lambda leaf: np.asarray(leaf, np.float32), params)
        tensors = self._tensor_map(network).dump(on_host)
        checkpoints.write_tensors(folder / checkpoints.WEIGHTS, tensors, {"format": "pt"})

    def _tensor_map(self, network: Transformer) -> TensorMap:
        # A checkpoint may have any task's head on top of the encoder, so a tensor of any name may be unused.
        return TensorMap(self.entries(network), unused=("",))

    def _current_name(self, name: str) -> str:
        """A tensor's name as today's transformers saves it for an encoder without a head."""
        for old, new in _OLD_ENDINGS.items():
            if name.endswith(old):
                name = name.removesuffix(old) + new
        return name.removeprefix(f"{self.model_type}.")


def block_entries(prefix: str, names: Mapping[str, str]) -> Entries:
    """The entries of all blocks. `names` gives the checkpoint's name for each layer of a `Block`."""
    entries = tensor_map.block("blocks", prefix + ".{}", names)
    return {path: entry._replace(stacked=True) for path, entry in entries.items()}


def _setting(field: dataclasses.Field[Any], config: Mapping[str, Any]) -> Any:
    """The value of a network's field, checked against the field's type."""
    name = field.name
    value = config.get(name, None if field.default is dataclasses.MISSING else field.default)
    if field.type is int:
        return checks.integer(name, value, least=0 if name.endswith("_id") else 1)
    if field.type is float:
        return checks.positive(name, value)
    if field.type == tuple[int, ...] and isinstance(value, list) and value:
        return tuple(checks.integer(name, entry) for entry in value)
    if type(value) is not field.type:
        raise ValueError(f"{name} cannot be {value!r}")
    return value
