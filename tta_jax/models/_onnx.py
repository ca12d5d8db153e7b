"""An ONNX file: loaded as a classifier, and saved back as the same graph with new weights."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from _dp_io import checkpoints, files
from _dp_nn.graphs.graph import Input
from _dp_nn.graphs.onnx_file import OnnxFile
from tta_jax.models import _configs, _image_processors, _timm
from tta_jax.models._classifier import Classifier, Tensors
from tta_jax.models._graph.network import GraphNetwork, only_input
from tta_jax.models._onnx_settings import OnnxSettings
from tta_jax.models._preprocessing import Preprocessing, Size

FILE_NAME = "model.onnx"
SETTINGS = (checkpoints.CONFIG, *_image_processors.FILES)
_PRIVACY = "dp_jax.privacy"  # in the file's metadata, because an ONNX file is often copied alone
_KEYS_OF_A_MODEL = {"id2label", "model_type", "pretrained_cfg", "problem_type"}


def load(path: Path, folder: Path, given: OnnxSettings, *, multi_label: bool) -> Classifier:
    """`folder` may hold the model's settings, which those that are `given` replace."""
    source = OnnxFile(path)
    channels_first, channels, size = _image_layout(only_input(source.graph))
    settings = {name: files.read_json(folder / name) for name in SETTINGS if (folder / name).exists()}
    if not settings.get(checkpoints.CONFIG, {}).keys() & _KEYS_OF_A_MODEL:
        settings[
            checkpoints.CONFIG
        ] = {}  # an application's own config.json must not be shared with the model
    settings = given.replacing(settings, size)
    config = settings[checkpoints.CONFIG]
    preprocessing = _preprocessing(settings, channels, size)
    if preprocessing and (dtype := only_input(source.graph).dtype).kind in "iu":
        _require_raw_pixels(preprocessing, dtype)
    size = preprocessing.shape if preprocessing else size or given.required_size()

    network = GraphNetwork(source.graph, (*size, channels), channels_first)
    labels = _labels(config, network.outputs)
    multi_label = multi_label or _configs.is_multi_label(config) or network.through_sigmoid
    if multi_label:
        config["problem_type"] = "multi_label_classification"

    def write(tensors: Tensors, out: Path, privacy: Mapping[str, Any]) -> None:
        before = source.graph.constants
        changed = {
            name: tensor
            for name, tensor in tensors.items()
            if name not in before or not np.array_equal(tensor, before[name].astype(np.float32, copy=False))
        }
        source.write(out / FILE_NAME, changed, network.new_inputs, {_PRIVACY: files.to_json(privacy)})
        for name, content in settings.items():
            (out / name).write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")

    return Classifier(
        network,
        preprocessing=preprocessing,
        labels=labels,
        multi_label=multi_label,
        write=write,
        own_record=dict(json.loads(source.metadata[_PRIVACY])) if _PRIVACY in source.metadata else None,
    )


def _image_layout(port: Input) -> tuple[bool, int, Size | None]:
    """Whether the channels come first, their number, and the image size if the graph fixes it."""
    if port.shape is None or len(port.shape) != 4:
        raise ValueError(
            f"it is no image classifier: its input '{port.name}' has the shape {port.shape}, and not the "
            "four axes of a batch of images"
        )
    if not {port.shape[1], port.shape[3]} & {1, 3, None}:
        raise ValueError(f"its input has the shape {port.shape}, but images are read with 1 or 3 channels")
    channels_first = port.shape[1] in (1, 3) or (port.shape[1] is None and port.shape[3] not in (1, 3))
    channels, height, width = port.shape[1:] if channels_first else (port.shape[3], *port.shape[1:3])
    return channels_first, channels or 3, (height, width) if height and width else None


def _preprocessing(settings: dict[str, Any], channels: int, size: Size | None) -> Preprocessing | None:
    config = settings[checkpoints.CONFIG] | {"num_channels": channels}
    alone, whole = (settings.get(name) for name in _image_processors.FILES)
    if (stored := (whole or {}).get("image_processor", alone)) is not None:
        return _image_processors.from_settings(stored, config, usual_class="ViT", shape=size)
    if "pretrained_cfg" not in config:
        return None
    preprocessing = _timm.preprocessing(config)
    if size not in (None, preprocessing.shape):
        raise ValueError(f"its config.json gives images of size {preprocessing.shape}, but it takes {size}")
    return preprocessing


def _require_raw_pixels(preprocessing: Preprocessing, dtype: np.dtype) -> None:
    if preprocessing.rescale != 1 or np.any(preprocessing.mean) or np.any(np.not_equal(preprocessing.std, 1)):
        raise ValueError(f"its input is {dtype}, so it takes raw pixels; give --rescale 1 --mean 0 --std 1")


def _labels(config: dict[str, Any], outputs: int) -> tuple[str, ...]:
    if "pretrained_cfg" in config:
        labels = _configs.timm_labels(config)
    elif config.keys() & {"id2label", "model_type"}:
        labels = _configs.transformers_labels(config)
    else:
        return tuple(map(str, range(outputs)))
    if len(labels) != outputs:
        raise ValueError(
            f"it has {len(labels)} labels but {outputs} outputs; either the labels are another model's, "
            "or it gives features and is no classifier"
        )
    return labels
