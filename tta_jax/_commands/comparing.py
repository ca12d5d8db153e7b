"""Comparing two models on unlabelled images, within a privacy budget."""

import dataclasses
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import dp_jax
from _dp_io import checks
from _dp_io.privacy_record import PrivacyRecord
from accounting._shared import LedgerOptions
from tta_jax._commands import adapt_options, admitting
from tta_jax._commands import class_shares as shares_table
from tta_jax._commands.judging import verdict_for
from tta_jax._images import batching
from tta_jax._images.image_set import open_images
from tta_jax._verdict import noisy_sum
from tta_jax._verdict.verdict import Verdict
from tta_jax.models import _precision
from tta_jax.models._loading import load_pair

_NEVER_COVERED = (
    "the runs that made the two models, and other runs on the same images, whose costs add to this one",
    "whatever the two models had already learned",
    "warnings",
)


@dataclasses.dataclass(frozen=True)
class Comparison:
    """What `compare_folder` found.

    Attributes:
        verdict: Whether the model looks better than its source, and why.
        privacy: The verdict's guarantee, with the keys of `privacy.json`. Without one, `private` is False.
        records: The number of images, or with `group_by` of people.
    """

    verdict: Verdict
    privacy: dict[str, Any]
    records: int


def compare_folder(
    images: str | Path,
    *,
    model: str | Path,
    source: str | Path,
    epsilon: float | None = None,
    delta: float = 1e-6,
    no_privacy: bool = False,
    insecure_seed: int | None = None,
    class_shares: str | Path | Mapping[str, float] | None = None,
    group_by: str | None = None,
    path_column: str | None = None,
    quoting: str | None = None,
    ledger: str | Path | None = None,
    budget: float | None = None,
    budget_delta: float | None = None,
    skip_spent: bool = False,
    copies: str | None = None,
    precision: str = "auto",
    **model_options: Any,
) -> Comparison:
    """Does what `dp-tta compare` does: judges `model` against `source` on images that have no labels.

    The verdict is (`epsilon`, `delta`) differentially private for replacing one record. It is a further use
    of the images, so its cost adds to that of any run that made either model from them. Mistakes raise
    ValueError or OSError before the slow work starts, and so does a run that would overspend. A `ledger` is
    charged after that work, before the verdict is returned. `model_options` are those of `load_classifier`.
    """
    gaussian = _mechanism(epsilon, delta, no_privacy, insecure_seed)
    price, unit = adapt_options.price_of(gaussian), "person" if group_by else "image"
    _precision.check(precision)
    ledger_options = LedgerOptions(
        ledger=ledger, budget=budget, budget_delta=budget_delta, skip_spent=skip_spent, copies=copies
    )
    ledger_options.require_guarantee(price is not None)
    image_set = open_images(images, path_column=path_column, group_by=group_by, quoting=quoting)
    changed, original = load_pair(model, source, **model_options)
    shares = None
    if class_shares is not None:
        shares = shares_table.read(class_shares, changed.labels, multi_label=changed.multi_label)
    for classifier in (changed, original):
        batching.require_readable(image_set, classifier)
    models = [(each, each._network.in_precision(precision)) for each in (changed, original)]
    admission, records = admitting.admit(
        image_set, ledger_options, command="compare", unit=unit, price=price, delta=delta
    )
    verdict = verdict_for(
        batching.shuffled(records, insecure_seed),
        models[0],
        models[1],
        noise_multiplier=gaussian.noise_multiplier,
        class_shares=shares,
        insecure_seed=insecure_seed,
    )
    privacy = admission.charge(_record(gaussian, delta, unit))
    return Comparison(verdict, privacy.to_dict(), len(records))


def _mechanism(
    epsilon: float | None, delta: float, no_privacy: bool, insecure_seed: int | None
) -> dp_jax.Gaussian:
    if no_privacy == (epsilon is not None):
        raise ValueError("give either --epsilon or, for a run without a guarantee, --no-privacy")
    checks.probability("delta", delta)
    checks.seed("--insecure-seed", insecure_seed)
    if epsilon is None:
        return noisy_sum.mechanism(0.0, insecure_seed)
    least = dp_jax.Gaussian.calibrate(epsilon, delta=delta, clip_norm=noisy_sum.CLIP_NORM, batch_size=1)
    return noisy_sum.mechanism(least.noise_multiplier, insecure_seed)


def _record(gaussian: dp_jax.Gaussian, delta: float, unit: str) -> PrivacyRecord:
    """The guarantee, computed from the mechanism and not from the epsilon that was asked for."""
    epsilon = gaussian.epsilon(delta=delta)
    mechanism: dict[str, Any] = {"name": "none"}
    if gaussian.noise_multiplier:
        mechanism = {
            "name": "gaussian",
            "clip_norm": gaussian.clip_norm,
            "noise_multiplier": gaussian.noise_multiplier,
            "seeded": gaussian.insecure_seed is not None,
        }
    limits = adapt_options._NOT_COVERED[unit] + _NEVER_COVERED
    return PrivacyRecord(
        epsilon=epsilon,
        delta=delta,
        adjacency="replace_one",
        unit=unit,
        mechanism=mechanism,
        not_covered=limits if math.isfinite(epsilon) else ("everything: this run has no guarantee",),
    )
