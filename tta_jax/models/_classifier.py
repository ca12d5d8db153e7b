"""A pretrained image classifier: loaded from a checkpoint, and saved back in the same layout."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, cast

import jax
import numpy as np
from PIL import Image

from _dp_io import checkpoints, files, hub, privacy_record
from tta_jax.models import _hugging_face, _image_processors, _layout, _precision, _timm
from tta_jax.models._layout import Blueprint

PyTree = Any

_SETTINGS = (checkpoints.CONFIG, *_image_processors.FILES)
_MOST = {"depth": 1000, "depths": 1000, "num_hidden_layers": 1000, "num_classes": 10**6, "num_labels": 10**6}


class Classifier:
    """A model from `load_classifier`.

    Attributes:
        params: The checkpoint's parameters, as a float32 pytree.
        labels: The class names, in the order of the logits. A single logit for "x" gives ("not x", "x").
        input_shape: (height, width, channels) of one preprocessed image.
    """

    def __init__(self, blueprint: Blueprint, folder: Path) -> None:
        self._blueprint = blueprint
        self._settings = {
            name: (folder / name).read_bytes() for name in _SETTINGS if (folder / name).exists()
        }
        tensors, self._metadata = checkpoints.read_weights(folder)
        self._layout = _layout.closest(blueprint.layouts, tensors)
        self._types = {name: tensor.dtype for name, tensor in tensors.items()}
        self.labels = blueprint.labels
        if len(self.labels) == 1:  # one logit decides between its label and the opposite
            self.labels = (f"not {self.labels[0]}", *self.labels)
        self.input_shape = (*blueprint.preprocessing.shape, blueprint.preprocessing.channels)
        images = jax.ShapeDtypeStruct((1, *self.input_shape), np.float32)
        expected = jax.eval_shape(blueprint.module.init, jax.random.key(0), images)["params"]
        self.params = _layout.to_params(tensors, self._layout, expected)
        # A left-over tensor means a variant that we would compute wrongly; ViT's pooler alone is unread.
        if unknown := [name for name in tensors if not name.startswith("vit.pooler.")]:
            raise ValueError(f"the tensor {unknown[0]} belongs to a variant that is not supported")
        self._unused = tensors

    def apply(self, params: PyTree, images: jax.Array | np.ndarray) -> jax.Array:
        """Logits [B, K] for preprocessed images [B, height, width, channels]."""
        with _precision.products_for(params):
            return cast(jax.Array, self._blueprint.module.apply({"params": params}, images))

    def preprocess(self, image: Image.Image) -> np.ndarray:
        """One image, prepared as the checkpoint prescribes, as float32[height, width, channels].

        Pass it as `Image.open` returned it: a copy or a conversion has lost a TIFF's depth and polarity.
        """
        return self._blueprint.preprocessing(image)

    def save(self, params: PyTree, directory: str | Path) -> None:
        """Writes a checkpoint with the source's layout into a new or empty folder."""
        with files.staged(Path(directory), may_be_empty_folder=True) as draft:
            draft.mkdir()
            tensors = self._unused | _layout.to_tensors(params, self._layout, self._types)
            checkpoints.write_tensors(draft / checkpoints.WEIGHTS, tensors, self._metadata)
            for name, content in self._settings.items():
                (draft / name).write_bytes(content)
            config = json.loads(self._settings[checkpoints.CONFIG])
            if changes := _dtype_changes(config, tensors):
                files.write_json(draft / checkpoints.CONFIG, config | changes)


def _dtype_changes(config: Mapping[str, Any], tensors: Mapping[str, np.ndarray]) -> dict[str, str]:
    """What `config` must say for transformers to load the float32 tensors without rounding them.

    transformers converts all tensors to the type that the config names or, failing that, to the first one's.
    """
    types = {tensor.dtype.name for tensor in tensors.values()}
    declared = {key: str(config[key]) for key in ("dtype", "torch_dtype") if config.get(key)}
    if "float32" in types and {"bfloat16", "float16"} & (set(declared.values()) or types):
        return dict.fromkeys(declared or ["dtype"], "float32")
    return {}


def load_classifier(id_or_dir: str | Path) -> Classifier:
    """Loads a ViT or ConvNeXt saved by transformers or timm, from a Hugging Face Hub id or a folder.

    Raises ValueError or OSError, naming the cause, for a missing, damaged or unsupported checkpoint.
    """
    folder = hub.locate(id_or_dir, _SETTINGS)
    with _naming(id_or_dir):
        blueprint = _read_blueprint(folder)
    # Weights are never cached without their privacy record, which an offline adaptation must find.
    folder = hub.locate(id_or_dir, [*_SETTINGS, *checkpoints.WEIGHT_FILES, privacy_record.FILE_NAME])
    with _naming(id_or_dir):
        return Classifier(blueprint, folder)


def _read_blueprint(folder: Path) -> Blueprint:
    config = files.read_json(folder / checkpoints.CONFIG)
    for name, value in (config | dict(config.get("model_args") or {})).items():
        if name in _MOST and np.sum(value) > _MOST[name]:
            raise ValueError(f"its {name} is over the limit of {_MOST[name]:,}")
    if "pretrained_cfg" in config:
        blueprint = _timm.blueprint(config)
    elif (architecture := config.get("model_type")) in _hugging_face.ARCHITECTURES:
        blueprint = _hugging_face.ARCHITECTURES[architecture](config, folder)
    else:
        raise ValueError(f"the architecture '{architecture}' is not supported; use a ViT or a ConvNeXt")
    _require_one_class_an_image(config.get("problem_type"), len(blueprint.labels))
    return blueprint


def _require_one_class_an_image(problem: str | None, outputs: int) -> None:
    """Our scores and objectives take a softmax over the outputs, or the sigmoid of a lone one."""
    if outputs == 0:
        raise ValueError("it has no classification head")
    lone_sigmoid = problem == "multi_label_classification" and outputs == 1
    if problem not in (None, "single_label_classification") and not lone_sigmoid:
        raise ValueError(
            f"its problem_type is '{problem}', but multi-label and regression models are not supported; "
            "if it does choose one class for each image, remove problem_type from its config.json"
        )


@contextlib.contextmanager
def _naming(model: str | Path) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise ValueError(f"cannot load the model {model}: its configuration lacks {error}") from error
    except (ArithmeticError, TypeError, ValueError) as error:
        raise ValueError(f"cannot load the model {model}: {error}") from error
