"""Folders of images, read as batches of one fixed shape."""

import collections
import heapq
import math
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, TypeVar

import jax
import numpy as np

from _dp_io import messages, record_ids
from _dp_nn.local_devices import LocalDevices
from dp_jax._shared import HostRandom
from tta_jax._images import decoding
from tta_jax._images.formats import dicom
from tta_jax.models._classifier import Classifier

T = TypeVar("T")

_READERS = min(8, os.cpu_count() or 1)


class Batch(NamedTuple):
    paths: Sequence[Path | None]
    pixels: np.ndarray  # [B, H, W, C]; B does not shrink at the end of the stream
    readable: np.ndarray  # bool[B]; False for padding too


def find(folder: Path) -> list[Path]:
    """Every image under `folder`, sorted. A file counts by its name alone, whatever it holds."""
    if not folder.is_dir():
        raise FileNotFoundError(
            f"{folder} is not a folder of images" if folder.exists() else f"{folder} does not exist"
        )
    paths, others = [], collections.Counter[str]()
    for path in _files(folder):
        if (suffix := path.suffix.lower()) in decoding.SUFFIXES:
            paths.append(path)
        else:
            others[suffix or "no extension"] += 1
    if any(path.suffix.lower() in dicom.SUFFIXES for path in paths):
        dicom.require_extra()
    if paths and others:
        kinds = ", ".join(f"{suffix}: {count}" for suffix, count in others.most_common(5))
        messages.warn(f"files in {folder} that are not named as images are left out ({kinds})")
    if not paths:
        raise ValueError(f"{folder} holds no images ({', '.join(sorted(decoding.SUFFIXES))})")
    return sorted(paths)


def _files(top: Path) -> Iterator[Path]:
    """Those that are not hidden. Reading a folder twice would use its records twice, so each is read once.

    Links are followed last, and the widest first, so that a link takes no part of another person's folder.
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


def shuffled(records: Sequence[T], insecure_seed: int | None) -> list[T]:
    """A secret, uniformly random order. In sorted order, one renamed file would shift every batch."""
    return [records[i] for i in HostRandom(insecure_seed).permutation(len(records))]


def copies(paths: Sequence[Path]) -> list[list[Path]]:
    """The groups of files with equal bytes."""
    groups = collections.defaultdict(list)
    for path in paths:
        if digest := record_ids.digest(path):
            groups[digest].append(path)
    return [group for group in groups.values() if len(group) > 1]


def require_readable(paths: Sequence[Path], classifier: Classifier, folder: Path) -> None:
    if all(isinstance(decoding.read(path, classifier), Exception) for path in paths):
        raise ValueError(f"none of the {len(paths)} image files in {folder} can be read")


def microbatch_size(classifier: Classifier) -> int:
    """How many images to send through a model at once. A CPU is fastest with what fits its cache."""
    fitting = 2 * 224 * 224 // (classifier.input_shape[0] * classifier.input_shape[1])
    return LocalDevices().count * (max(1, min(64, fitting)) if jax.default_backend() == "cpu" else 64)


def cut(records: Sequence[T], size: int, window: int = 1) -> list[Sequence[T]]:
    """Groups of `size` in order, then short or empty ones up to a whole number of windows of `window`."""
    slots = math.ceil(len(records) / (size * window)) * size * window
    return [records[start : start + size] for start in range(0, slots, size)]


def batches(
    paths: Sequence[Path], classifier: Classifier, size: int, description: str, window: int = 1
) -> Iterator[Batch]:
    """Reads `paths` in order, then pads to a whole number of windows of `window` batches."""
    return read(cut(paths, size, window), classifier, size, description)


def read(
    groups: Sequence[Sequence[Path | None]], classifier: Classifier, size: int, description: str
) -> Iterator[Batch]:
    """Each group as a batch, padded to `size`. None in a group is padding too.

    An unreadable image keeps its slot, so that no other image changes batch. Threads decode the next batch
    while the caller works on this one.
    """
    with ThreadPoolExecutor(_READERS) as readers:
        decoded = (
            readers.map(lambda path: path and decoding.read(path, classifier), group) for group in groups
        )
        coming = next(decoded)
        for group in messages.progress(groups, description):
            batch = Batch(group, np.zeros((size, *classifier.input_shape), np.float32), np.zeros(size, bool))
            for slot, pixels in enumerate(coming):
                if isinstance(pixels, Exception):
                    messages.warn(f"cannot read {group[slot]}: {pixels}")
                elif pixels is not None:
                    batch.pixels[slot], batch.readable[slot] = pixels, True
            coming = next(decoded, iter(()))
            yield batch
