"""Image files, read as batches of one fixed shape."""

import math
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

import jax
import numpy as np

from _dp_io import messages
from _dp_nn.local_devices import LocalDevices
from dp_jax._shared import HostRandom
from tta_jax._core import microbatch
from tta_jax._images import file_types
from tta_jax._images.image_set import ImageSet
from tta_jax._images.stored import StoredImage
from tta_jax.models._classifier import Classifier

T = TypeVar("T")

_THREADS = min(8, os.cpu_count() or 1)


class ImageBatch(NamedTuple):
    paths: Sequence[StoredImage | None]
    pixels: np.ndarray  # [B, H, W, C]; B does not shrink at the end of the stream
    readable: np.ndarray  # bool[B]; False for padding too


def shuffled(records: Sequence[T], insecure_seed: int | None) -> list[T]:
    """A secret, uniformly random order. In sorted order, one renamed file would shift every batch."""
    return [records[i] for i in HostRandom(insecure_seed).permutation(len(records))]


def require_readable(images: ImageSet, classifier: Classifier) -> None:
    classifier._require_preprocessing()
    if all(isinstance(file_types.read(path, classifier), Exception) for path in images.files):
        first = images.files[0]
        raise ValueError(
            f"none of the {len(images.files)} image files in {images.source} can be read; "
            f"the first is {first}: {file_types.read(first, classifier)}"
        )


def microbatch_size(classifier: Classifier) -> int:
    """How many images to send through a model at once. A CPU is fastest with what fits its cache."""
    per_device = 64
    if jax.default_backend() == "cpu":
        per_device = min(per_device, microbatch.fitting_cpu_cache(classifier.input_shape))
    return LocalDevices().count * per_device


def cut(records: Sequence[T], size: int, window: int = 1) -> list[Sequence[T]]:
    """Cuts `records` into groups of `size`, and adds empty groups up to a multiple of `window` groups."""
    slots = math.ceil(len(records) / (size * window)) * size * window
    return [records[start : start + size] for start in range(0, slots, size)]


def read(
    groups: Sequence[Sequence[StoredImage | None]], classifier: Classifier, size: int, description: str
) -> Iterator[ImageBatch]:
    """Each group as a batch, padded to `size`. None in a group is padding too.

    An unreadable image keeps its slot, so that no other image changes batch. Threads decode the next batch
    while the caller works on this one.
    """
    with ThreadPoolExecutor(_THREADS) as pool:
        decoded = (
            pool.map(lambda path: path and file_types.read(path, classifier), group) for group in groups
        )
        coming = next(decoded)
        for group in messages.progress(groups, description):
            batch = ImageBatch(
                group, np.zeros((size, *classifier.input_shape), np.float32), np.zeros(size, bool)
            )
            for slot, pixels in enumerate(coming):
                if isinstance(pixels, Exception):
                    messages.warn(f"cannot read {group[slot]}: {pixels}")
                elif pixels is not None:
                    batch.pixels[slot], batch.readable[slot] = pixels, True
            coming = next(decoded, iter(()))
            yield batch
