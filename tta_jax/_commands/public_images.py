"""Images that a run uses without noise: EATA's Fisher images, and the default's reference images."""

from pathlib import Path
from typing import Any

import numpy as np

from tta_jax._core.parameters import Selector
from tta_jax._default.alignment import reference_images
from tta_jax._images import batching, stored
from tta_jax._images.image_set import ImageSet, open_images
from tta_jax._methods.fisher import fisher_information
from tta_jax.models._classifier import Classifier


def require_disjoint(protected: ImageSet, folder: str | Path, flag: str) -> None:
    """Raises if a file of the stream, or a copy of it, is among the public images."""
    public = open_images(folder)
    in_protected, in_public = set(protected.files), set(public.files)
    for group in stored.copies([*protected.files, *public.files]):
        if in_protected.intersection(group) and in_public.intersection(group):
            raise ValueError(f"{group[0]} is also among the {flag}, which are used without noise")


def reference(classifier: Classifier, folder: str | Path) -> np.ndarray:
    """As many of the folder's readable images as the default uses, preprocessed. They are always the same."""
    files, found = batching.shuffled(open_images(folder).files, insecure_seed=0), []
    groups = batching.cut(files[: reference_images.MOST], 64)
    for batch in batching.read(groups, classifier, 64, "Reading the reference images"):
        found += list(batch.pixels[batch.readable])
    if len(found) < reference_images.LEAST:
        raise ValueError(
            f"--reference-images needs at least {reference_images.LEAST} readable images, "
            f"and {folder} has {len(found)}"
        )
    return np.stack(found)


def fisher(classifier: Classifier, folder: Path, trainable: Selector | None = None) -> Any:
    """EATA's Fisher information, from a folder of public images."""
    images = open_images(folder)
    batching.require_readable(images, classifier)
    # Shuffled, since a batch of one class has a far larger mean gradient than EATA's beta expects.
    groups = batching.cut(batching.shuffled(images.files, insecure_seed=0), 64)
    batches = batching.read(groups, classifier, 64, "Reading the public images")
    return fisher_information(
        classifier.apply,
        classifier.params,
        (batch.pixels[batch.readable] for batch in batches if batch.readable.any()),
        trainable=trainable,
        microbatch_size=batching.microbatch_size(classifier),
    )
