"""A pretrained image classifier: loaded from a checkpoint, and saved back in the same layout."""

import contextlib
import json
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, cast

import jax
import numpy as np
from PIL import Image

from _dp_io import checkpoints, files, hub, privacy_record
from _dp_nn import tensor_map
from tta_jax.models import _image_processors, _precision, _registry
from tta_jax.models._architecture import Blueprint

PyTree = Any

_SETTINGS = (checkpoints.CONFIG, *_image_processors.FILES)
# A damaged config.json must not make us build an enormous model.
_MAX = {"depth": 1000, "depths": 1000, "num_hidden_layers": 1000, "num_classes": 10**6, "num_labels": 10**6}


class Classifier:
    """A pretrained image classifier, with the preprocessing that it was trained with.

    Get one from `load_classifier`. `apply` and `params` are what the adapters take, and `save` writes
    adapted parameters as a checkpoint that transformers or timm can load.

    Attributes:
        params: The checkpoint's parameters, as a float32 pytree.
        labels: The class names, in the order of the logits. A model with a single logit for "x" has the
            labels ("not x", "x").
        input_shape: (height, width, channels) of one preprocessed image.
    """

    def __init__(self, blueprint: Blueprint, folder: Path) -> None:
        self._blueprint = blueprint
        self._settings = {
            name: (folder / name).read_bytes() for name in _SETTINGS if (folder / name).exists()
        }
        tensors, self._metadata = checkpoints.read_weights(folder)
        self._tensor_map = max(blueprint.tensor_maps, key=lambda candidate: candidate.count_found(tensors))
        self._dtypes = {name: tensor.dtype for name, tensor in tensors.items()}
        self.labels = blueprint.labels
        if len(self.labels) == 1:  # one logit decides between its label and the opposite
            self.labels = (f"not {self.labels[0]}", *self.labels)
        self.input_shape = (*blueprint.preprocessing.shape, blueprint.preprocessing.channels)
        images = jax.ShapeDtypeStruct((1, *self.input_shape), np.float32)
        self.params = self._tensor_map.load(tensors, tensor_map.param_shapes(blueprint.module, images))
        self._unused = tensors  # what `load` left, which `save` writes back unchanged

    def apply(self, params: PyTree, images: jax.Array | np.ndarray) -> jax.Array:
        """The logits [B, K] of preprocessed images [B, height, width, channels].

        It is a pure function of `params` and `images`, so it works under `jax.jit` and `jax.grad`.
        """
        with _precision.products_for(params):
            return cast(jax.Array, self._blueprint.module.apply({"params": params}, images))

    def preprocess(self, image: Image.Image) -> np.ndarray:
        """One image, prepared as the checkpoint prescribes, as float32[height, width, channels].

        Pass the image as `Image.open` returned it. A copy or a conversion has lost the tags that give a
        TIFF's bit depth and say whether zero is black or white.
        """
        return self._blueprint.preprocessing(image)

    def save(self, params: PyTree, directory: str | Path) -> None:
        """Writes `params` into a new or empty folder, as a checkpoint in the format of the original.

        Each tensor keeps its original type, unless that would round an adapted value.
        """
        with files.staged(Path(directory), may_be_empty_folder=True) as draft:
            draft.mkdir()
            tensors = dict(self._unused)
            for name, tensor in self._tensor_map.dump(params).items():
                tensors[name] = _cast_if_exact(tensor, self._dtypes[name])
            checkpoints.write_tensors(draft / checkpoints.WEIGHTS, tensors, self._metadata)
            for name, content in self._settings.items():
                (draft / name).write_bytes(content)
            config = json.loads(self._settings[checkpoints.CONFIG])
            if changes := _dtype_changes(config, tensors):
                files.write_json(draft / checkpoints.CONFIG, config | changes)


def _cast_if_exact(tensor: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if tensor.dtype == dtype:
        return tensor
    converted = tensor.astype(dtype)
    return converted if np.array_equal(converted, tensor) else tensor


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
    with _errors_naming(id_or_dir):
        blueprint = _read_blueprint(folder)
    # The privacy record is downloaded with the weights, so that a later run without a network finds it.
    folder = hub.locate(id_or_dir, [*_SETTINGS, *checkpoints.WEIGHT_FILES, privacy_record.FILE_NAME])
    with _errors_naming(id_or_dir):
        return Classifier(blueprint, folder)


def _read_blueprint(folder: Path) -> Blueprint:
    config = files.read_json(folder / checkpoints.CONFIG)
    for name, value in (config | dict(config.get("model_args") or {})).items():
        if name in _MAX and np.sum(value) > _MAX[name]:
            raise ValueError(f"its {name} is over the limit of {_MAX[name]:,}")
    blueprint = _registry.blueprint(config, folder)
    _require_single_label(config.get("problem_type"), len(blueprint.labels))
    return blueprint


def _require_single_label(problem: str | None, outputs: int) -> None:
    """Our scores and losses take a softmax over the outputs, or the sigmoid of a single output."""
    if outputs == 0:
        raise ValueError("it has no classification head")
    lone_sigmoid = problem == "multi_label_classification" and outputs == 1
    if problem not in (None, "single_label_classification") and not lone_sigmoid:
        raise ValueError(
            f"its problem_type is '{problem}', but multi-label and regression models are not supported; "
            "if it does choose one class for each image, remove problem_type from its config.json"
        )


@contextlib.contextmanager
def _errors_naming(model: str | Path) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise ValueError(f"cannot load the model {model}: its configuration lacks {error}") from error
    except (ArithmeticError, TypeError, ValueError) as error:
        raise ValueError(f"cannot load the model {model}: {error}") from error


def early_norms(params: Mapping[str, Any]) -> Callable[[tuple[str, ...]], bool]:
    """Selects the norms that SAR and DeYO adapt: not the final one, nor the last quarter of blocks."""

    def position(block: str) -> list[int]:
        return [int(number) for number in re.findall(r"\d+", block)]

    blocks = sorted((name for name in params if "block_" in name), key=position)
    frozen = {"final_norm", *blocks[len(blocks) - len(blocks) // 4 :]}
    return lambda path: path[0] not in frozen and len(path) > 1 and path[-2].endswith("norm")
