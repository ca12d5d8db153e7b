"""Finding a folder's image files, and grouping them into records: one for each image, or for each person."""

import collections
import heapq
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from _dp_io import messages, record_ids
from tta_jax._images import file_types


class Record(NamedTuple):
    """What the guarantee protects, and what fills one slot of a batch: an image, or a person's images."""

    id: str  # public, and made from names alone
    paths: Sequence[Path]
    admitted: bool = True  # otherwise it keeps its slot and is predicted, but nothing is learned from it


def find(folder: Path) -> list[Path]:
    """Every image under `folder`, sorted. A file counts by its name alone, whatever it holds."""
    if not folder.is_dir():
        raise FileNotFoundError(
            f"{folder} is not a folder of images" if folder.exists() else f"{folder} does not exist"
        )
    paths, others = [], collections.Counter[str]()
    for path in _files(folder):
        if (suffix := path.suffix.lower()) in file_types.READERS:
            paths.append(path)
        else:
            others[suffix or "no extension"] += 1
    file_types.require_extras(paths)
    if paths and others:
        kinds = ", ".join(f"{suffix}: {count}" for suffix, count in others.most_common(5))
        messages.warn(f"files in {folder} that are not named as images are left out ({kinds})")
    if not paths:
        raise ValueError(f"{folder} holds no images ({', '.join(sorted(file_types.READERS))})")
    return sorted(paths)


def _files(top: Path) -> Iterator[Path]:
    """The files that are not hidden. Each folder is visited once, or its records would be used twice.

    Links are followed after real folders, and the link with the shallowest target first. Otherwise a link
    into one person's folder could be visited first, and those images would count as another person's.
    """
    seen, waiting = set(), [(0, top)]
    while waiting:
        for parent, folders, names in os.walk(heapq.heappop(waiting)[1], onerror=_raise):
            if (real := Path(parent).resolve()) in seen:
                folders.clear()
                continue
            seen.add(real)
            folders[:] = [name for name in folders if not name.startswith(".")]
            for link in (path for name in folders if (path := Path(parent, name)).is_symlink()):
                heapq.heappush(waiting, (len(link.resolve().parts), link))
            yield from (Path(parent, name) for name in names if not name.startswith("."))


def _raise(error: OSError) -> None:
    raise error


def copies(paths: Sequence[Path]) -> list[list[Path]]:
    """The groups of files with equal bytes."""
    groups = collections.defaultdict(list)
    for path in paths:
        if digest := record_ids.digest(path):
            groups[digest].append(path)
    return [group for group in groups.values() if len(group) > 1]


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
