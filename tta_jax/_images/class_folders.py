"""Which class a folder's name or a table's cell means: a label, an ImageNet wnid or a class index."""

import functools
import importlib.resources
import re
import unicodedata
from collections.abc import Sequence

import numpy as np

_NO_LABEL = ("none", "no finding", "")


@functools.cache
def imagenet_wnids() -> list[str]:
    """The WordNet ids of the ILSVRC 2012 classes, in the order of a model's logits."""
    return importlib.resources.files(__package__).joinpath("imagenet_wnids.txt").read_text("ascii").split()


def truth(names: Sequence[str], labels: Sequence[str], *, multi_label: bool) -> np.ndarray:
    """bool[images, classes], from what each image's class is called, and never from the folders' order."""
    rows = {}
    for name in dict.fromkeys(names):
        rows[name] = np.zeros(len(labels), bool)
        rows[name][_classes_of(name, labels) if multi_label else _class_of(name, labels)] = True
    return np.array([rows[name] for name in names])


def joined(labels: Sequence[str]) -> str:
    """The name of a set of labels."""
    return "+".join(labels) or _NO_LABEL[0]


def _classes_of(name: str, labels: Sequence[str]) -> list[int]:
    if _plain(name) in map(_plain, labels):  # a label may itself hold a "+", or be "No Finding"
        return [_class_of(name, labels)]
    return [] if _plain(name) in _NO_LABEL else [_class_of(part, labels) for part in re.split(r"[+|]", name)]


def _class_of(name: str, labels: Sequence[str]) -> int:
    if not name:
        raise ValueError("an image's label, or a part of it, is empty; fill it in, or leave the image out")
    wnids = imagenet_wnids() if len(labels) == len(imagenet_wnids()) else []
    # Where labels are themselves numbers, a number that is no label must not be taken for an index.
    numbered = any(label.isdecimal() and int(label) != i for i, label in enumerate(labels))
    # The classes that the name could mean, from the strictest way of reading it to the loosest.
    readings = (
        [i for i, label in enumerate(labels) if label == name],
        [i for i, label in enumerate(labels) if _plain(label) == _plain(name)],
        [i for i, label in enumerate(labels) if _plain(name) in map(_plain, label.split(","))],
        [i for i, wnid in enumerate(wnids) if wnid == name],
        [int(name)] if name.isdecimal() and int(name) < len(labels) and not numbered else [],
    )
    matches = next(filter(None, readings), [])
    if len(matches) > 1:
        raise ValueError(
            f"the class name {name!r} could mean the classes {matches}; name it by its class index"
        )
    if not matches:
        raise ValueError(
            f"the class name {name!r} is not one of the model's {len(labels)} classes; "
            f"name it by label (such as '{labels[0]}'), wnid or class index"
        )
    return matches[0]


def _plain(text: str) -> str:
    return unicodedata.normalize("NFC", text).replace("_", " ").strip().casefold()
