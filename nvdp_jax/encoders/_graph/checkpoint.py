"""Reading an encoder that runs as a graph, and writing a copy of it that needs no PyTorch."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax

from _dp_io import files, formats
from _dp_io.checkpoints import CONFIG
from _dp_nn.graphs import graph_writing
from _dp_nn.graphs.graph import Graph
from _dp_nn.graphs.onnx_file import OnnxFile
from nvdp_jax.encoders._graph import exported
from nvdp_jax.encoders._graph.network import GraphNetwork, Settings
from nvdp_jax.encoders._inputs import ReaderOptions
from nvdp_jax.encoders._source import Source
from nvdp_jax.encoders._text import tokenizer_files
from nvdp_jax.encoders._text.tokenizing import Tokenizer, Vocabulary

_FORMAT_VERSION = 1
_MODEL = "model.onnx"
_TOP_STATES = ("last_hidden_state", "token_embeddings")  # as Optimum names them for the two libraries


class GraphArchitecture:
    """Stands for every text encoder that has no `Architecture` of its own."""

    model_type = "nvdp_graph"  # in the copies that we write
    audio = False
    tunable = False

    def check(self, source: Source, config: Mapping[str, Any]) -> None:
        """Refuses a model whose `config.json` shows that it is no text encoder."""
        if config["model_type"] != self.model_type:
            with _naming(source, config):
                exported.require_text_encoder(source, config)

    def read(self, options: ReaderOptions) -> tuple[GraphNetwork, Any, Tokenizer]:
        """From a copy that we wrote, from weights that PyTorch exports, or else from an ONNX file."""
        source, config = options.source, options.config
        pipeline: dict[str, Any] | None
        if config["model_type"] == self.model_type:
            folder = source.locate([*tokenizer_files.FILES, f"{_MODEL}*"])
            formats.check_version(config.get("format_version"), _FORMAT_VERSION, source=folder / CONFIG)
            settings = formats.decode(config, Settings, source=folder / CONFIG)
            graph, pipeline = OnnxFile(folder / _MODEL).graph, tokenizer_files.read_saved(folder).pipeline
        elif options.trained:
            raise ValueError(f"{source.id_or_dir} is damaged: it has model type {config['model_type']!r}")
        else:
            path = source.only_onnx()
            with _naming(source, config):
                graph, pipeline = (_top_states(path), None) if path else exported.read(source, config)
                settings = Settings.of(config, graph)
        with _naming(source, config):
            network, params = GraphNetwork.split(graph, settings)
        vocabulary = Vocabulary(settings.vocab_size, settings.type_vocab_size, settings.max_tokens)
        return network, params, Tokenizer(vocabulary, options, pipeline)

    def write(self, folder: Path, network: Any, params: Any) -> None:
        stated = {"model_type": self.model_type, "format_version": _FORMAT_VERSION}
        files.write_json(folder / CONFIG, stated | dataclasses.asdict(network.settings))
        constants = {**network.graph.constants, **jax.device_get(params)}
        graph_writing.write(dataclasses.replace(network.graph, constants=constants), folder / _MODEL)


GRAPH = GraphArchitecture()


def _top_states(path: Path) -> Graph:
    """The part of an ONNX encoder that gives its token states. Such a file has no output for lower layers."""
    graph = OnnxFile(path).graph
    if not (names := [name for name in _TOP_STATES if name in graph.outputs]):
        raise ValueError(f"its graph gives {', '.join(graph.outputs)}, and no {' or '.join(_TOP_STATES)}")
    return graph.computing(names[:1])


@contextlib.contextmanager
def _naming(source: Source, config: Mapping[str, Any]) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(
            f"cannot use encoder '{source.id_or_dir}' of model type {config['model_type']!r}: {error}"
        ) from error
