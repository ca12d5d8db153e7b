"""Which class a folder's name means: a label, an ImageNet wnid or a class index."""

import functools
import importlib.resources
import unicodedata
from collections.abc import Sequence
from pathlib import Path


@functools.cache
def imagenet_wnids() -> list[str]:
    """The WordNet ids of the ILSVRC 2012 classes, in the order of a model's logits."""
    return importlib.resources.files(__package__).joinpath("imagenet_wnids.txt").read_text("ascii").split()


def true_classes(paths: Sequence[Path], folder: Path, labels: Sequence[str]) -> list[int]:
    """Each image's class, from the name of its first-level folder, and never from the folders' order."""
    if loose := [path for path in paths if path.parent == folder]:
        raise ValueError(f"{loose[0]} has no class: put each image in a folder named after its class")
    names = [path.relative_to(folder).parts[0] for path in paths]
    classes = {name: _class_of(name, labels) for name in dict.fromkeys(names)}
    return [classes[name] for name in names]


def _class_of(name: str, labels: Sequence[str]) -> int:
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
        raise ValueError(f"the folder '{name}' could mean the classes {matches}; name it by its class index")
    if not matches:
        raise ValueError(
            f"the folder '{name}' is not one of the model's {len(labels)} classes; "
            f"name it by label (such as '{labels[0]}'), wnid or class index"
        )
    return matches[0]


def _plain(text: str) -> str:
    return unicodedata.normalize("NFC", text).replace("_", " ").strip().casefold()
