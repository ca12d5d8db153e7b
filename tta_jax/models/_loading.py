"""Loading a classifier, whichever way it was saved."""

import inspect
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from _dp_io import checkpoints
from tta_jax.models import _checkpoint, _errors, _onnx
from tta_jax.models._classifier import Classifier
from tta_jax.models._onnx_settings import Numbers, OnnxSettings


def load_classifier(
    id_or_dir: str | Path,
    *,
    multi_label: bool = False,
    labels: str | Path | Sequence[str] | None = None,
    mean: Numbers | None = None,
    std: Numbers | None = None,
    rescale: float | None = None,
    image_size: Numbers | None = None,
    resize: int | None = None,
    bgr: bool = False,
) -> Classifier:
    """Loads an image classifier. Raises ValueError or OSError if it is missing, damaged or unsupported.

    The arguments from `labels` on are for an ONNX file that has no `config.json` and
    `preprocessor_config.json` beside it. A pixel p, from 0 to 255, enters it as (p * rescale - mean) / std.

    Args:
        id_or_dir: An ONNX file, a folder with `model.onnx`, or the folder or Hugging Face Hub id of a
            transformers or timm checkpoint.
        multi_label: Declares that each logit is a yes or no of its own. It is needed only if the model's
            `config.json` does not say so, and its graph does not end in a sigmoid.
        labels: The class names, or a text file with one on each line. By default, the class indices.
        mean: One number, or one for each channel.
        std: Likewise.
        rescale: By default, 1 / 255.
        image_size: A side, or (height, width), for a graph that takes any size.
        resize: Resizes the shorter side to this length, and crops the centre. By default, the whole image
            is resized to fit.
        bgr: Whether the model takes blue first and red last. `mean` and `std` are then in that order too.
    """
    given = OnnxSettings(
        labels=labels, mean=mean, std=std, rescale=rescale, image_size=image_size, resize=resize, bgr=bgr
    )
    if path := _onnx_file(Path(id_or_dir)):
        with _errors.naming(id_or_dir):
            classifier = _onnx.load(_target(path), Path(home_of(id_or_dir)), given, multi_label=multi_label)
    elif not given.is_empty():
        raise ValueError(
            f"labels and preprocessing can be given only for an ONNX file; {id_or_dir} is not one"
        )
    else:
        classifier = _checkpoint.load(id_or_dir, multi_label=multi_label)
    classifier._source = id_or_dir
    return classifier


def load_pair(model: str | Path, source: str | Path, **options: Any) -> list[Classifier]:
    """Two models with the same classes. The settings of a bare ONNX file apply only to ONNX models."""
    if bool(_onnx_file(Path(model))) == bool(_onnx_file(Path(source))):
        pair = [load_classifier(name, **options) for name in (model, source)]
    else:
        shared = {"multi_label": options.get("multi_label", False)}
        pair = [
            load_classifier(name, **options if _onnx_file(Path(name)) else shared) for name in (model, source)
        ]
    if (pair[0].labels, pair[0].multi_label) != (pair[1].labels, pair[1].multi_label):
        raise ValueError(f"{model} and {source} have different classes, so they cannot be compared")
    for classifier in pair:
        classifier._require_preprocessing()
    return pair


def _onnx_file(model: Path) -> Path | None:
    if model.suffix.lower() == ".onnx" and not model.is_dir():
        if not model.exists():
            raise FileNotFoundError(f"the model {model} does not exist")
        return model
    if not model.is_dir() or checkpoints.has_weights(model) or any(model.glob("pytorch_model*.bin")):
        return None
    if (model / _onnx.FILE_NAME).exists():
        return model / _onnx.FILE_NAME
    if other := min([*model.glob("*.onnx"), *model.glob("onnx/*.onnx")], default=None):
        raise ValueError(f"{model} has no {_onnx.FILE_NAME}; to use {other}, give that file")
    return None


def _target(path: Path) -> Path:
    """The file that a link names. The Hub's cache keeps each file apart, under a hash."""
    while path.is_symlink() and "blobs" not in path.readlink().parts:
        path = path.parent / path.readlink()
    return path


def home_of(model: str | Path) -> str | Path:
    """The folder, or Hub id, that holds a model's settings and any `privacy.json`.

    For a file, that is the folder it is in, or the one above a folder `onnx`, as on the Hub. A link leads to
    its target's folder, if that has settings.
    """
    if not (path := Path(model)).is_file():
        return model
    folders = [_target(path).parent, path.parent]
    folders += [folder.absolute().parent for folder in folders if folder.absolute().name == "onnx"]
    return next((folder for folder in folders if (folder / checkpoints.CONFIG).exists()), path.parent)


def split_options(options: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The options that `load_classifier` takes, and the others."""
    ours = inspect.signature(load_classifier).parameters
    return (
        {name: value for name, value in options.items() if name in ours},
        {name: value for name, value in options.items() if name not in ours},
    )
