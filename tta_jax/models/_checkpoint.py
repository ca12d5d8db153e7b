"""A checkpoint of transformers or timm: loaded as a classifier, and saved back in the same layout."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from _dp_io import checkpoints, files, hub, privacy_record
from _dp_nn import tensor_map
from tta_jax.models import _configs, _errors, _image_processors, _registry
from tta_jax.models._architecture import Blueprint
from tta_jax.models._classifier import Classifier, Tensors
from tta_jax.models._flax_network import FlaxNetwork
from tta_jax.models._pytorch.checkpoint import ExportPlan

_SETTINGS = (checkpoints.CONFIG, *_image_processors.FILES)
# A damaged config.json must not make us build an enormous model.
_MAX = {"depth": 1000, "depths": 1000, "num_hidden_layers": 1000, "num_classes": 10**6, "num_labels": 10**6}


def load(id_or_dir: str | Path, *, multi_label: bool) -> Classifier:
    """`multi_label` declares such a head, whatever the checkpoint's configuration says."""
    folder = hub.locate(id_or_dir, _SETTINGS)
    with _errors.naming(id_or_dir):
        config = files.read_json(folder / checkpoints.CONFIG)
        multi_label |= _configs.is_multi_label(config)
        plan = _read_plan(config, folder)
    # The privacy record is downloaded with the weights, so that a later run without a network finds it.
    folder = hub.locate(id_or_dir, [*_SETTINGS, *checkpoints.WEIGHT_FILES, privacy_record.FILE_NAME])
    if not checkpoints.has_weights(folder):
        folder = hub.locate(id_or_dir, [*_SETTINGS, *checkpoints.PYTORCH_FILES, privacy_record.FILE_NAME])
    with _errors.naming(id_or_dir):
        return _classifier(plan, folder, multi_label)


def _tuned_network(blueprint: Blueprint, stored: Tensors) -> FlaxNetwork:
    """Removes from `stored` the tensors that it uses."""
    names = max(blueprint.tensor_maps, key=lambda candidate: candidate.count_found(stored))
    input_shape = (*blueprint.preprocessing.shape, blueprint.preprocessing.channels)
    images = jax.ShapeDtypeStruct((1, *input_shape), np.float32)
    params = names.load(stored, tensor_map.param_shapes(blueprint.module, images))
    return FlaxNetwork(blueprint.module, names, params, input_shape)


def _classifier(plan: Blueprint | ExportPlan, folder: Path, multi_label: bool) -> Classifier:
    settings = {name: (folder / name).read_bytes() for name in _SETTINGS if (folder / name).exists()}
    stored, metadata = checkpoints.read_weights(folder)
    dtypes = {name: tensor.dtype for name, tensor in stored.items()}
    network = _tuned_network(plan, stored) if isinstance(plan, Blueprint) else plan.network(stored)

    def write(adapted: Tensors, out: Path, _: object) -> None:
        # The tensors that the network does not use are written back unchanged.
        tensors = stored | {
            name: checkpoints.cast_if_exact(tensor, dtypes[name]) for name, tensor in adapted.items()
        }
        checkpoints.write_tensors(out / checkpoints.WEIGHTS, tensors, metadata)
        for name, content in settings.items():
            (out / name).write_bytes(content)
        config = json.loads(settings[checkpoints.CONFIG])
        if changes := _dtype_changes(config, tensors):
            files.write_json(out / checkpoints.CONFIG, config | changes)

    return Classifier(
        network,
        preprocessing=plan.preprocessing,
        labels=plan.labels,
        multi_label=multi_label,
        write=write,
    )


def _dtype_changes(config: Mapping[str, Any], tensors: Mapping[str, np.ndarray]) -> dict[str, str]:
    """What `config` must say for transformers to load the float32 tensors without rounding them.

    transformers converts all tensors to the type that the config names or, failing that, to the first one's.
    """
    types = {tensor.dtype.name for tensor in tensors.values()}
    declared = {key: str(config[key]) for key in ("dtype", "torch_dtype") if config.get(key)}
    if "float32" in types and {"bfloat16", "float16"} & (set(declared.values()) or types):
        return dict.fromkeys(declared or ["dtype"], "float32")
    return {}


def _read_plan(config: Mapping[str, Any], folder: Path) -> Blueprint | ExportPlan:
    for name, value in {**config, **(config.get("model_args") or {})}.items():
        if name in _MAX and np.sum(value) > _MAX[name]:
            raise ValueError(f"its {name} is over the limit of {_MAX[name]:,}")
    plan = _registry.blueprint(config, folder) or ExportPlan.read(config, folder)
    if not plan.labels:
        raise ValueError("it has no classification head")
    return plan
