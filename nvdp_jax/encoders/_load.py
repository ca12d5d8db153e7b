"""From the name of a checkpoint to an `Encoder`."""

from pathlib import Path
from typing import Any

from _dp_io import checkpoints, checks, files, hub
from _dp_io.checkpoints import CONFIG
from nvdp_jax.encoders._architecture import Architecture
from nvdp_jax.encoders._encoder import Encoder
from nvdp_jax.encoders._inputs import ReaderOptions
from nvdp_jax.encoders._registry import ARCHITECTURES


def load(
    id_or_dir: str | Path,
    *,
    max_tokens: int | None = None,
    default_at_most: int | None = None,
    trained: bool = False,
) -> Encoder:
    """The encoder in a folder or on the Hugging Face Hub.

    Args:
        id_or_dir: The checkpoint.
        max_tokens: Where rows are cut, in tokens or frames, unless the network's own limit is lower. By
            default it is the length that the checkpoint's tokenizer states.
        default_at_most: A ceiling for that default.
        trained: Whether this is the copy in a model's folder, which must tokenise as it did in training.
    """
    if max_tokens is not None:
        max_tokens = checks.integer("max_tokens", max_tokens)
    architecture, config = identify(id_or_dir)
    network = architecture.read_network(config, name=str(id_or_dir))
    options = ReaderOptions(id_or_dir, config, max_tokens, default_at_most, trained)
    reader = architecture.reader(network, options)
    # The weights come last, so that a refusal does not wait for their download.
    params = architecture.read_params(hub.locate(id_or_dir, checkpoints.WEIGHT_FILES), network)
    return Encoder(architecture=architecture, network=network, params=params, reader=reader)


def identify(id_or_dir: str | Path) -> tuple[Architecture, dict[str, Any]]:
    """A checkpoint's architecture and its `config.json`. It downloads nothing else."""
    config = files.read_json(hub.locate(id_or_dir, [CONFIG]) / CONFIG)
    kind = config.get("model_type")
    for architecture in ARCHITECTURES:
        if architecture.model_type == kind:
            return architecture, config
    supported = ", ".join(repr(architecture.model_type) for architecture in ARCHITECTURES)
    raise ValueError(f"encoder '{id_or_dir}' has model type {kind!r}; only {supported} are supported")
