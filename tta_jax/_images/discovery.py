"""What one slot of a folder's stream holds: an image, or all the images of a person."""

import collections
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from _dp_io import record_ids


class Record(NamedTuple):
    id: str  # public, and from names alone
    paths: Sequence[Path]
    admitted: bool = True  # otherwise it keeps its slot and is predicted, but nothing is learned from it


def of_images(paths: Sequence[Path], folder: Path) -> list[Record]:
    return [Record(record_ids.canonical(path.relative_to(folder).as_posix()), [path]) for path in paths]


def of_people(paths: Sequence[Path], folder: Path) -> list[Record]:
    """A person is a first-level folder. Folders whose names only look different are one person."""
    people = collections.defaultdict(list)
    for path in paths:
        if path.parent == folder:
            raise ValueError(
                f"{path} belongs to nobody; with --group-by folder, move it into its person's folder"
            )
        people[record_ids.canonical(path.relative_to(folder).parts[0])].append(path)
    return [Record(*person) for person in people.items()]
