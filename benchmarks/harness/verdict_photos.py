"""A real model's verdicts on corrupted photos, beside the true change in its accuracy."""

import functools
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

import accounting
import dp_jax
import tta_jax
from _dp_io import files, messages
from tta_jax._commands import judging
from tta_jax._images import batching
from tta_jax._images.image_set import open_images
from tta_jax._verdict import budget

from harness.verdict_pairs import DELTA, EPSILON
from sources import imagenet

CHANGES = ("default", "default undone", "runaway tent", "damaged")
_BATCH = 16


def corrupted(root: Path, shift: str, severity: int, limit: int, out: Path) -> Path:
    """A folder of `limit` photos in a random order, named by their place in it and their class."""
    folder = out / "photos" / f"{root.resolve().name} {shift} {severity} {limit}"
    if not folder.exists():
        photos = imagenet.generated(root, shift, severity)
        order = np.random.default_rng(0).permutation(photos.size)[:limit].tolist()
        with files.staged(folder) as draft:
            draft.mkdir()
            for place, index in enumerate(messages.progress(order, "Corrupting")):
                image, label = photos.read(index)
                image.convert("RGB").save(draft / f"{place:06} {label}.png", compress_level=1)
    return folder


class Photos:
    def __init__(self, folder: Path, model: str) -> None:
        self.images, self.classifier = open_images(folder), tta_jax.load_classifier(model)
        self.source = self.classifier._network.in_precision("auto")
        self.changed, self.accuracy = functools.cache(self._changed), functools.cache(self._accuracy)

    def judged(self, change: str) -> dict[str, Any]:
        """The true gain, and the verdict that `adapt` would give at `EPSILON`."""
        after, before = ("source", "default") if change == "default undone" else (change, "source")
        noise = accounting.noise_multiplier(EPSILON, delta=DELTA) / budget.SHARE**0.5
        verdict = judging.verdict_for(
            self.images.records,
            (self.classifier, self.changed(after)),
            (self.classifier, self.changed(before)),
            noise_multiplier=noise,
            class_shares=None,
            insecure_seed=None,
            most_records=budget.records_needed(noise),
        )
        return {"gain": 100 * (self.accuracy(after) - self.accuracy(before)), "verdict": verdict.to_dict()}

    def _batches(self, size: int, description: str, limit: int | None = None) -> Any:
        return batching.read(
            batching.cut(self.images.files[:limit], size), self.classifier, size, description
        )

    def _accuracy(self, how: str) -> float:
        params, apply = jax.device_put(self.changed(how)), jax.jit(self.classifier.apply)
        batches = self._batches(batching.microbatch_size(self.classifier), "Scoring")
        predicted = np.concatenate([np.argmax(apply(params, b.pixels), axis=1)[b.readable] for b in batches])
        return float(
            np.mean(predicted == [int(Path(file.name).stem.split()[1]) for file in self.images.files])
        )

    def _changed(self, how: str) -> Any:
        if how == "source":
            return self.source
        if how == "damaged":
            rng = np.random.default_rng(0)
            return jax.tree.map(
                lambda x: (x * rng.normal(1, 0.2 * (x.ndim > 1), x.shape)).astype(x.dtype),
                jax.device_get(self.source),
            )
        apply, lanes = self.classifier.apply, batching.microbatch_size(self.classifier)
        if how == "default":
            records, classes = len(self.images.files), len(self.classifier.labels)
            adapter = tta_jax.default_adapter(
                apply, epsilon=10.0, delta=DELTA, records=records, classes=classes, microbatch_size=lanes
            )
        else:
            clipping = dp_jax.ClipOnly(clip_norm=1.0, batch_size=_BATCH)
            optimizer = optax.sgd(2.0, 0.9)
            adapter = tta_jax.adapter(
                apply, tta_jax.tent(), optimizer, privacy=clipping, microbatch_size=lanes
            )
        state, step = adapter.init(self.classifier.params), jax.jit(adapter.step)
        for batch in self._batches(_BATCH, "Adapting", None if how == "default" else 12 * _BATCH):
            state, _ = step(self.source, state, batch.pixels, batch.readable)
        return adapter.merge(self.source, state)
