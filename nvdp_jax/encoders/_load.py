"""From the name of a checkpoint to an `Encoder`."""

from pathlib import Path
from typing import Any

from _dp_io import checks
from _dp_io.checkpoints import CONFIG
from nvdp_jax.encoders import _source
from nvdp_jax.encoders._architecture import Architecture
from nvdp_jax.encoders._encoder import Encoder
from nvdp_jax.encoders._graph.checkpoint import GRAPH, GraphArchitecture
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
    source = _source.find(id_or_dir)
    architecture, config = _identify(source)
    options = ReaderOptions(source, config, max_tokens, default_at_most, trained)
    if isinstance(architecture, Architecture):
        network = architecture.read_network(config, name=str(id_or_dir))
        reader = architecture.reader(network, options)
        # The weights come last, so that a refusal does not wait for their download.
        if architecture.audio or trained or not source.only_onnx():
            params = architecture.read_params(source.weights(), network)
            return Encoder(architecture=architecture, network=network, params=params, reader=reader)
    graph, params, tokenizer = GRAPH.read(options)
    return Encoder(architecture=GRAPH, network=graph, params=params, reader=tokenizer)


def identify(id_or_dir: str | Path) -> tuple[Architecture | GraphArchitecture, dict[str, Any]]:
    """A checkpoint's architecture and its `config.json`. It downloads no weights.

    So a BERT or RoBERTa that has only an ONNX file is found to be a graph by `load` alone.
    """
    return _identify(_source.find(id_or_dir))


def _identify(source: _source.Source) -> tuple[Architecture | GraphArchitecture, dict[str, Any]]:
    config = source.config()
    if not isinstance(kind := config.get("model_type"), str):
        raise ValueError(f"the {CONFIG} of encoder '{source.id_or_dir}' names no model type")
    for architecture in ARCHITECTURES:
        if architecture.model_type == kind:
            return architecture, config
    GRAPH.check(source, config)
    return GRAPH, config
