"""Judging pairs of small models from their stored logits, with the product's statistics and decision."""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

import accounting
from _dp_io import checkpoints, files
from tta_jax._verdict import budget, decision, noisy_sum, statistics, views

from sources import changed_models
from sources.changed_models import LENGTH, Stream

EPSILON, DELTA = 4.0, 1e-6
DRAWS = 10  # of the noise, for each pair
_NOISE = accounting.noise_multiplier(EPSILON, delta=DELTA)
_ADAPT_NOISE = _NOISE / budget.SHARE**0.5
# The noise multiplier, and the records that are read.
BUDGETS = {"compare": (_NOISE, LENGTH), "adapt": (_ADAPT_NOISE, budget.records_needed(_ADAPT_NOISE))}


class Pairs:
    """All the changed versions of one small model."""

    def __init__(self, model: str, data: Path, out: Path) -> None:
        self.data, self.out = data, out
        self.retrainer = changed_models.Retrainer(model, data, out)
        self._on_views = jax.jit(
            jax.vmap(lambda params, *image: self.retrainer.apply(params, views.both(*image)), (None, 0, 0))
        )

    def logits(self, stream: Stream, how: str) -> np.ndarray:
        """[images, views, classes], computed on first use."""
        path = self.out / "logits" / f"{' '.join(map(str, stream))} {how}.safetensors"
        if not path.exists():
            params = self.retrainer.params if how == "source" else self.retrainer.changed(how, stream)
            parts = zip(
                np.split(stream.images(self.data)[0], 30), np.split(np.arange(LENGTH), 30), strict=True
            )
            logits = np.concatenate([self._on_views(params, *part) for part in parts])
            with files.staged(path) as draft:
                checkpoints.write_tensors(draft, {"logits": logits})
        return checkpoints.read_tensors(path)[0]["logits"]

    def judged(self, stream: Stream) -> list[dict[str, Any]]:
        """A row for each change, head, budget and declaration: the true gain, and the outcomes."""
        source, classes = self.logits(stream, "source"), stream.images(self.data)[1]
        changed = {how: self.logits(stream, how) for how in changed_models.RETRAINED}
        changed |= {how: edit(source) for how, edit in changed_models.logit_edits(stream.seed).items()}
        rows = []
        for head, labels in changed_models.heads(stream).items():
            # The right answer for each class of garment.
            answers = np.eye(changed_models.CLASSES, dtype=bool) if labels is None else labels.T
            multi_label = labels is not None and len(labels) > 1
            if labels is not None and not multi_label:
                answers = np.hstack([~answers, answers])
            predict = functools.partial(_predictions, labels=labels, multi_label=multi_label)
            before, layout = predict(source), statistics.Layout(answers.shape[1], multi_label)
            for how, logits in changed.items():
                after = predict(logits)
                right = [(each[:, 0] == answers[classes]).all(axis=1).mean() for each in (after, before)]
                pair = {"head": head, "change": how, "mix": stream.mix, "gain": 100 * (right[0] - right[1])}
                rows += [pair | row for row in _outcomes(after, before, layout, stream.shares @ answers)]
        return rows


def _predictions(logits: np.ndarray, *, labels: np.ndarray | None, multi_label: bool) -> np.ndarray:
    logits = logits if labels is None else changed_models.pooled(logits, labels)
    predictions = statistics.predictions(logits, multi_label=multi_label)
    assert predictions is not None, "a changed model's logits are not finite"
    return predictions


def _outcomes(
    after: np.ndarray, before: np.ndarray, layout: statistics.Layout, shares: np.ndarray
) -> Iterator[dict[str, Any]]:
    # Few images differ in their four predictions, so each kind's clipped vector is computed once.
    images = np.packbits(np.hstack([after, before]).reshape(LENGTH, -1), axis=1)
    _, examples, kinds = np.unique(images, axis=0, return_index=True, return_inverse=True)
    vectors = np.array(
        [noisy_sum.clipped_total([layout.vector([(after[i], before[i])])], layout.size) for i in examples]
    )
    for command, (noise, records) in BUDGETS.items():
        total = vectors[kinds.ravel()[:records]].sum(axis=0)
        sums = [np.asarray(noisy_sum.noised(total, noisy_sum.mechanism(noise, None))) for _ in range(DRAWS)]
        for declared in (True, False):
            decide = functools.partial(
                decision.decide,
                labels=list(map(str, range(layout.classes))),
                multi_label=layout.multi_label,
                class_shares=shares if declared else None,
                noise_multiplier=noise,
                records=records,
            )
            yield {"command": command, "declared": declared, "outcomes": [decide(s).outcome for s in sums]}
