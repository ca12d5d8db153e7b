"""A checkpoint of transformers, as the graph that PyTorch exports and the tokenizer that it builds."""

import hashlib
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from _dp_io import checkpoints, hub
from _dp_nn.graphs import export, export_cache, markers
from _dp_nn.graphs.graph import Graph
from nvdp_jax.encoders._graph import worker
from nvdp_jax.encoders._source import MODULES, Source
from nvdp_jax.encoders._text import tokenizer_files

# Settings that only models of images or sound have.
_NOT_TEXT = ("audio_config", "conv_dim", "image_size", "num_mel_bins", "vision_config")
_GENERATOR = re.compile(r"ForCausalLM|GPT\w*LMHead")
_SENTENCE_PIECES = "*.model"


def require_text_encoder(source: Source, config: Mapping[str, Any]) -> None:
    """Refuses what its `config.json` shows to be something else. It needs neither weights nor PyTorch."""
    if not isinstance(config.get("vocab_size"), int) or any(config.get(key) for key in _NOT_TEXT):
        raise ValueError("it is not a text encoder, and the only model type for speech is 'wav2vec2'")
    if config.get("quantization_config"):
        raise ValueError("it has a quantization_config, but quantised weights are not supported")
    # sentence-transformers makes encoders of some generators, and keeps their class's name.
    generators = list(filter(_GENERATOR.search, map(str, config.get("architectures") or ())))
    if generators and not (hub.locate(source.id_or_dir, [MODULES]) / MODULES).is_file():
        raise ValueError(f"it is not a text encoder, but a {generators[0]}, which generates text")


def read(source: Source, config: Mapping[str, Any]) -> tuple[Graph, dict[str, Any]]:
    """The graph with its weights, and the tokenizer in the format of tokenizer.json."""
    onnx, folder = export.require("onnx"), source.locate([*tokenizer_files.FILES, _SENTENCE_PIECES])
    paths = [path for name in (*tokenizer_files.FILES, _SENTENCE_PIECES) for path in folder.glob(name)]
    # Without one, transformers would make up a tokenizer that knows only its special tokens.
    if not any(path.name in tokenizer_files.VOCABULARIES or path.match(_SENTENCE_PIECES) for path in paths):
        raise ValueError("it has no tokenizer.json, nor any older vocabulary")
    tensors = checkpoints.read_weights(source.weights())[0]
    request = {
        "config": config,
        **markers.describe(tensors),
        "tokenizer_arguments": tokenizer_files.sentence_arguments(folder),
    }
    description = {**request, "tokenizer": {path.name: _digest(path) for path in paths}}
    content = export_cache.cached(description, lambda: worker.run({**request, "folder": str(folder)}))
    model = onnx.load_model_from_string(content)
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    return export.with_weights(model, tensors).graph, json.loads(metadata[worker.TOKENIZER])


def _digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()
