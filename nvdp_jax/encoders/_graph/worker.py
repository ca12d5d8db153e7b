"""Exporting a text encoder and its tokenizer from transformers, in a process of its own.

The graph is traced on synthetic tokens and holds no weights. No code of the checkpoint's own runs.
"""

import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from _dp_io import checkpoints
from _dp_nn.graphs import export, export_process, interpreter, transformers_modules
from _dp_nn.graphs.markers import Markers
from nvdp_jax.encoders._graph.network import IDS, INPUTS, MASK, Settings, run_row

TOKENIZER = "tokenizer"  # the key in the export's metadata of a finished tokenizer.json
_TRACED_LENGTH = 11
_CHECKED_LENGTHS = (6, 512)
_TOLERANCE = 1e-3  # of a layer's largest value; far above rounding, and far below a wrong position or mask


def run(request: Mapping[str, Any]) -> bytes:
    """The serialised export. `request` holds the arguments of `_export`."""
    return export_process.run(__name__, request)


def _export(
    folder: str,
    config: dict[str, Any],
    shapes: dict[str, list[int]],
    integers: list[str],
    tokenizer_arguments: dict[str, Any],
) -> bytes:
    markers = Markers(shapes, integers)
    encoder = _encoder(config, markers.tensors())
    tokenizer = _tokenizer(folder, tokenizer_arguments)
    accepted = inspect.signature(encoder.forward).parameters
    names = [
        name for name in INPUTS if name in accepted and name in (IDS, MASK, *tokenizer.model_input_names)
    ]
    row = dict(zip(INPUTS, _synthetic_row(_TRACED_LENGTH, config["vocab_size"], padding=0), strict=True))
    module = _with_states(encoder, names)
    model = export.export(module, {name: row[name][None] for name in names}, field=None, open_axis=1)
    markers.connect(model, module)
    del encoder, module
    _check(model, Path(folder), config, names)
    model.metadata_props.add(key=TOKENIZER, value=tokenizer.backend_tokenizer.to_str())
    return bytes(model.SerializeToString())


def _encoder(config: Mapping[str, Any], tensors: Mapping[str, Any]) -> Any:
    """The model without any head, or the encoder of an encoder-decoder."""
    _, transformers = export.require("torch"), export.require("transformers")
    kind, models = config["model_type"], transformers.MODEL_MAPPING
    if kind not in transformers.CONFIG_MAPPING or transformers.CONFIG_MAPPING[kind] not in models:
        own = ", and a checkpoint's own code is never run" if config.get("auto_map") else ""
        raise ValueError(f"transformers {transformers.__version__} has no such model{own}")
    settings = transformers.CONFIG_MAPPING[kind].from_dict({**config, "return_dict": True})
    settings.use_cache = False
    encoders = transformers.MODEL_FOR_TEXT_ENCODING_MAPPING
    classes = (encoders if type(settings) in encoders else models)[type(settings)]
    module, _ = transformers_modules.build(
        classes[0] if isinstance(classes, tuple | list) else classes, settings, tensors
    )
    if module.config.is_encoder_decoder:
        module = module.get_encoder()
    if module.main_input_name != IDS:
        raise ValueError(f"it is not a text encoder, for it reads {module.main_input_name}")
    return module.eval()


def _tokenizer(folder: str, arguments: Mapping[str, Any]) -> Any:
    try:
        tokenizer = export.require("transformers").AutoTokenizer.from_pretrained(
            folder, **{**arguments, "trust_remote_code": False, "local_files_only": True}
        )
    except Exception as error:  # each class of tokenizer fails in its own way
        raise ValueError(
            f"transformers could not build its tokenizer: {export.first_cause(error)}"
        ) from error
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ValueError(f"its {type(tokenizer).__name__} cannot be stored as a tokenizer.json")
    return tokenizer


def _with_states(encoder: Any, names: list[str]) -> Any:
    """A module from the inputs `names` to all hidden states, or to the top one where their shapes differ."""

    def forward(self: Any, *inputs: Any) -> tuple[Any, ...]:
        result = self.encoder(**dict(zip(names, inputs, strict=True)), output_hidden_states=True)
        top, lower = result.last_hidden_state, (result.hidden_states or ())[:-1]
        return (*lower, top) if all(state.shape == top.shape for state in lower) else (top,)

    module = type("States", (export.require("torch").nn.Module,), {"forward": forward})().eval()
    module.encoder = encoder
    return module


def _synthetic_row(length: int, vocab_size: int, *, padding: int) -> tuple[np.ndarray, ...]:
    """Ids, a mask and segment ids. The last token is padding."""
    mask = np.arange(length) < length - 1
    ids = np.where(mask, np.random.default_rng(0).integers(vocab_size, size=length), padding)
    return ids, mask.astype(np.int64), np.zeros(length, np.int64)


def _check(model: Any, folder: Path, config: Mapping[str, Any], names: list[str]) -> None:
    """Compares the graph with PyTorch at other lengths, since a trace keeps only one side of a branch."""
    torch, tensors = export.require("torch"), checkpoints.read_weights(folder)[0]
    graph = export.with_weights(model, tensors).graph
    interpreter.require_supported(graph)
    settings = Settings.of(config, graph)
    state = {name: checkpoints.to_pytorch(tensors.pop(name)) for name in list(tensors)}
    module = _with_states(_encoder(config, state), names)
    for length in sorted({min(length, settings.max_tokens) for length in _CHECKED_LENGTHS}):
        row = _synthetic_row(length, settings.vocab_size, padding=settings.pad_token_id)
        with torch.no_grad():
            expected = module(*(torch.from_numpy(row[INPUTS.index(name)][None]) for name in names))
        for ours, theirs in zip(run_row(graph, {}, *row), expected, strict=True):
            ours, theirs = ours[:, :-1], theirs.numpy()[:, :-1]
            if ours.shape != theirs.shape or not abs(ours - theirs).max() <= _TOLERANCE * abs(theirs).max():
                raise ValueError(f"its exported graph differs from PyTorch on a text of {length} tokens")


if __name__ == "__main__":
    export_process.serve(_export)
