"""Passing records through two models, for a private verdict on which is better."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np

from tta_jax._core.parameters import PyTree
from tta_jax._images import batching
from tta_jax._images.image_set import Record
from tta_jax._verdict import decision, noisy_sum, statistics, views
from tta_jax._verdict.verdict import Verdict
from tta_jax.models._classifier import Classifier

Model = tuple[Classifier, PyTree]

_READ_AT_ONCE = 32


def verdict_for(
    records: Sequence[Record],
    model: Model,
    source: Model,
    *,
    noise_multiplier: float,
    class_shares: np.ndarray | None,
    insecure_seed: int | None,
    most_records: int | None = None,
) -> Verdict:
    """Judges `model` against `source`, on the first `most_records` of `records` in their secret order.

    For replacing one record, it costs one Gaussian sum with this noise multiplier. A record that is
    unreadable or not admitted, or for which either model's logits are not finite, adds nothing to that sum.
    """
    records, classifier = records[:most_records], model[0]
    layout = statistics.Layout(len(classifier.labels), classifier.multi_label)
    gaussian = noisy_sum.mechanism(noise_multiplier, insecure_seed)
    total = noisy_sum.clipped_total(vectors(records, model, source, layout), layout.size)
    return decision.decide(
        np.asarray(noisy_sum.noised(total, gaussian), float),
        labels=classifier.labels,
        multi_label=classifier.multi_label,
        class_shares=class_shares,
        noise_multiplier=noise_multiplier,
        records=len(records),
    )


def vectors(
    records: Sequence[Record], model: Model, source: Model, layout: statistics.Layout
) -> Iterator[np.ndarray]:
    """Each record's vector. They have no noise yet, so are secret."""
    records = [record if record.admitted else record._replace(paths=[]) for record in records]
    compiled = functools.cache(_compiled)  # after an adaptation, the two models share a program
    # One model's pass ends before the other's starts, since each prepares the images in its own way.
    of_source = list(_predictions(records, source, compiled(source[0]), "Judging the source"))
    of_model = _predictions(records, model, compiled(model[0]), "Judging the model")
    images = zip(of_model, of_source, strict=True)
    for record in records:
        yield layout.vector(itertools.islice(images, len(record.paths)))
    next(images, None)  # ends the progress bar


def _compiled(classifier: Classifier) -> Callable[..., jax.Array]:
    return jax.jit(lambda params, image, turn: classifier.apply(params, views.both(image, turn)))


def _predictions(
    records: Sequence[Record], model: Model, apply: Callable[..., jax.Array], description: str
) -> Iterator[np.ndarray | None]:
    """For each image of each record. An image passes through the model alone, so no other can affect it."""
    (classifier, params), paths = model, [path for record in records for path in record.paths]
    if not paths:
        return
    params = jax.device_put(params)
    # Counted from each record's own slot, so that nobody's number of images changes another's move.
    turns = (slot + image for slot, record in enumerate(records) for image in range(len(record.paths)))
    for batch in batching.read(batching.cut(paths, _READ_AT_ONCE), classifier, _READ_AT_ONCE, description):
        for lane, turn in enumerate(itertools.islice(turns, len(batch.paths))):
            if batch.readable[lane]:
                logits = np.asarray(apply(params, batch.pixels[lane], turn), np.float32)
                yield statistics.predictions(logits, multi_label=classifier.multi_label)
            else:
                yield None
