"""Conversion between Hugging Face BERT checkpoints and the parameters of `Bert`."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from flax import traverse_util

from _dp_io import checkpoints, files
from accounting import _checks
from nvdp_jax.encoders._bert import BertConfig

CONFIG = "config.json"

# Other values would load without complaint and give wrong states.
_IMPLEMENTED = {"hidden_act": "gelu", "position_embedding_type": "absolute", "is_decoder": False}
_OLD_NAMES = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}


class _Tensor(NamedTuple):
    theirs: str
    ours: str
    shape: tuple[int, ...]

    def convert(self, value: np.ndarray) -> np.ndarray:
        """Either direction: PyTorch's linear weights are the transposes of Flax's kernels."""
        return np.asarray(value.T if self.ours.endswith("kernel") else value, np.float32, order="C")


def _tensors(config: BertConfig) -> Iterator[_Tensor]:
    width, inner = config.hidden_size, config.intermediate_size

    def table(theirs: str, ours: str, rows: int) -> Iterator[_Tensor]:
        yield _Tensor(f"embeddings.{theirs}_embeddings.weight", f"{ours}/embedding", (rows, width))

    def norm(theirs: str, ours: str) -> Iterator[_Tensor]:
        yield _Tensor(f"{theirs}.LayerNorm.weight", f"{ours}/scale", (width,))
        yield _Tensor(f"{theirs}.LayerNorm.bias", f"{ours}/bias", (width,))

    def dense(theirs: str, ours: str, inputs: int, outputs: int) -> Iterator[_Tensor]:
        yield _Tensor(f"{theirs}.weight", f"{ours}/kernel", (outputs, inputs))
        yield _Tensor(f"{theirs}.bias", f"{ours}/bias", (outputs,))

    yield from table("word", "words", config.vocab_size)
    yield from table("token_type", "types", config.type_vocab_size)
    yield from table("position", "positions", config.max_position_embeddings)
    yield from norm("embeddings", "embedding_norm")
    for index in range(config.num_hidden_layers):
        layer, block = f"encoder.layer.{index}", f"block_{index}"
        for name in ("query", "key", "value"):
            yield from dense(f"{layer}.attention.self.{name}", f"{block}/{name}", width, width)
        yield from dense(f"{layer}.attention.output.dense", f"{block}/attention_out", width, width)
        yield from norm(f"{layer}.attention.output", f"{block}/attention_norm")
        yield from dense(f"{layer}.intermediate.dense", f"{block}/mlp_in", width, inner)
        yield from dense(f"{layer}.output.dense", f"{block}/mlp_out", inner, width)
        yield from norm(f"{layer}.output", f"{block}/mlp_norm")


def read_config(folder: Path, *, name: str) -> BertConfig:
    """The sizes of the checkpoint in `folder`. Anything that `Bert` does not compute is refused."""
    stored = files.read_json(folder / CONFIG)
    if (kind := stored.get("model_type")) != "bert":
        raise ValueError(f"encoder '{name}' has model type {kind!r}; only 'bert' is supported")
    for key, implemented in _IMPLEMENTED.items():
        if stored.get(key, implemented) != implemented:
            raise ValueError(f"encoder '{name}' has {key} {stored[key]!r}; only {implemented!r} is supported")
    sizes: dict[str, Any] = {}
    for field in dataclasses.fields(BertConfig):
        check = _checks.integer if field.type is int else _checks.positive
        default = None if field.default is dataclasses.MISSING else field.default
        sizes[field.name] = check(f"{field.name} in {folder / CONFIG}", stored.get(field.name, default))
    config = BertConfig(**sizes)
    if config.hidden_size % config.num_attention_heads:
        raise ValueError(f"hidden_size in {folder / CONFIG} is not a multiple of num_attention_heads")
    return config


def read_params(folder: Path, config: BertConfig) -> Any:
    """The parameters in `folder`. Task heads are ignored; a missing or misshapen tensor is an error."""
    path = folder / checkpoints.WEIGHTS
    stored = {_current_name(name): value for name, value in checkpoints.read_tensors(path)[0].items()}
    flat = {}
    for tensor in _tensors(config):
        if tensor.theirs not in stored:
            raise ValueError(f"{path} lacks the tensor {tensor.theirs}")
        value = stored.pop(tensor.theirs)
        if value.shape != tensor.shape:
            raise ValueError(
                f"{tensor.theirs} in {path} has shape {value.shape}; {CONFIG} says {tensor.shape}"
            )
        flat[tensor.ours] = tensor.convert(value)
    return traverse_util.unflatten_dict(flat, sep="/")


def _current_name(name: str) -> str:
    for old, new in _OLD_NAMES.items():
        name = name.replace(old, new)
    return name.removeprefix("bert.")


def write(folder: Path, config: BertConfig, params: Any) -> None:
    """Writes a checkpoint. The source's `config.json` is not copied, because it can hold a path."""
    files.write_json(folder / CONFIG, {"model_type": "bert", **_IMPLEMENTED, **dataclasses.asdict(config)})
    flat = traverse_util.flatten_dict(params, sep="/")
    tensors = {tensor.theirs: tensor.convert(flat[tensor.ours]) for tensor in _tensors(config)}
    checkpoints.write_tensors(folder / checkpoints.WEIGHTS, tensors, {"format": "pt"})
