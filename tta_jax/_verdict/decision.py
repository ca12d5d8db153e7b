"""From the noisy sum and public facts to a verdict. Nothing here sees a record."""

import dataclasses
import functools
import math
from collections.abc import Sequence

import numpy as np

from tta_jax._verdict import measures
from tta_jax._verdict.measures import Measures
from tta_jax._verdict.statistics import Layout
from tta_jax._verdict.verdict import Outcome, Verdict

_LEAST_RECORDS, _LEAST_COUNT_DEVIATIONS = 50, 8
_LEAST_CHANGED, _LEAST_CHANGED_DEVIATIONS = 0.01, 4

_AGREEMENT_WEIGHT = 0.4
_DECLARED_WEIGHT, _ASSUMED_WEIGHT = 1.0, 0.4  # of the misplaced predictions
_LEAST_EVIDENCE = 0.015
_STANDARD_ERRORS = 1.645  # one-sided, at 95%

_RUINED_AGREEMENT = 0.12  # without declared shares, no evening out excuses a fall this large
_STARVED_BELOW = 0.5
_TOLERATED_STARVED = 0.02  # of the classes, so none unless there are at least 50
_USUALLY_USABLE = 0.9  # if a smaller share is usable, the reasons say so


def decide(
    noisy: np.ndarray,
    *,
    labels: Sequence[str],
    multi_label: bool,
    class_shares: np.ndarray | None,
    noise_multiplier: float,
    records: int,
) -> Verdict:
    """`noisy` is the sum over `records` slots, usable or not."""
    layout, declared = Layout(len(labels), multi_label), class_shares is not None
    usable, noise = float(layout.usable(noisy)), layout.noise_in_count(noise_multiplier)
    if min(usable, records) < max(_LEAST_RECORDS, _LEAST_COUNT_DEVIATIONS * noise):
        reason = "There are too few usable records to judge by" + (" at this epsilon." if noise else ".")
        return Verdict(outcome="unclear", reasons=(reason,), records=records, declared_shares=declared)
    expected = _assumed_shares(noisy, layout) if class_shares is None else class_shares
    found = measures.measure(noisy, layout, noise_multiplier, expected)
    case = _Case(found, labels, expected, declared, min(usable / records, 1.0))
    outcome, conclusion = case.conclusion()
    return Verdict(
        outcome=outcome,
        reasons=(conclusion, *case.observations()),
        records=records,
        declared_shares=declared,
        usable=case.usable,
        changed=found.changed,
        agreement=found.agreement.model,
        source_agreement=found.agreement.source,
        misplaced=found.misplaced.model,
        source_misplaced=found.misplaced.source,
        evidence=case.evidence,
        threshold=case.threshold,
        starved=tuple(labels[index] for index in case.starved),
    )


def _assumed_shares(noisy: np.ndarray, layout: Layout) -> np.ndarray:
    """Even shares. But a yes or no is seldom even, so it is taken to be as common as the source finds it."""
    if layout.multi_label or layout.classes == 2:
        return layout.rates(noisy).predicted[1].clip(0, 1)
    return np.full(layout.classes, 1 / layout.classes)


@dataclasses.dataclass(frozen=True)
class _Case:
    found: Measures
    labels: Sequence[str]
    expected: np.ndarray
    declared: bool
    usable: float

    @property
    def _weight(self) -> float:
        return _DECLARED_WEIGHT if self.declared else _ASSUMED_WEIGHT

    @property
    def evidence(self) -> float:
        return _AGREEMENT_WEIGHT * self.found.agreement.change - self._weight * self.found.misplaced.change

    @property
    def threshold(self) -> float:
        errors = _AGREEMENT_WEIGHT * self.found.agreement.error, self._weight * self.found.misplaced.error
        return max(_LEAST_EVIDENCE, _STANDARD_ERRORS * math.hypot(*errors))

    @functools.cached_property
    def starved(self) -> list[int]:
        model, source = self.found.predicted
        due = np.minimum(source, self.expected)
        return np.flatnonzero((model < _STARVED_BELOW * due) & (due - model > self.found.resolution)).tolist()

    def conclusion(self) -> tuple[Outcome, str]:
        found, doubt = self.found, _STANDARD_ERRORS * self.found.agreement.error
        if found.changed < max(_LEAST_CHANGED, _LEAST_CHANGED_DEVIATIONS * found.noise_in_changed):
            return "unclear", "The model predicts almost as the source does, whatever its confidence."
        if self.evidence < -self.threshold:
            return "worse", "The evidence is against the model, by more than noise and sampling explain."
        if not self.declared and found.agreement.change < -max(_RUINED_AGREEMENT, doubt):
            return "worse", "The model's predictions are far less stable than the source's."
        if self.evidence <= self.threshold:
            return "unclear", "The evidence either way is too weak to tell the models apart."
        if not self.declared and found.agreement.change <= doubt:
            return "unclear", "The model only evens out the classes, which does harm if they are uneven."
        if len(self.starved) > _TOLERATED_STARVED * len(self.labels):
            return "unclear", "The evidence is for the model, but it may have given up on a class."
        return "better", "The evidence is for the model, by more than noise and sampling explain."

    def observations(self) -> list[str]:
        agreement, misplaced = self.found.agreement, self.found.misplaced
        shares = "declared" if self.declared else "assumed"
        said = [
            f"The two differ on about {self.found.changed:.0%} of the images, which bounds any gain or loss.",
            f"When an image is slightly moved, the model's agreement with itself is {agreement.model:.0%} "
            f"of the way from chance to perfect, and the source's {agreement.source:.0%}.",
            f"The {shares} class shares leave no room for {misplaced.model:.0%} of the model's predictions, "
            f"and for {misplaced.source:.0%} of the source's.",
        ]
        if self.starved:
            worst = max(self.starved, key=lambda index: -np.subtract(*self.found.predicted[:, index]))
            model, source = self.found.predicted[:, worst]
            others = f" It is one of {len(self.starved)} such classes." * (len(self.starved) > 1)
            said.append(
                f"The model predicts {self.labels[worst]!r} for about {model:.1%} of the images, and the "
                f"source for {source:.1%}.{others}"
            )
        if self.usable < _USUALLY_USABLE:
            said.append(
                f"It rests on about {self.usable:.0%} of the records. The others had no budget left, "
                "could not be read, or gave logits that are not finite."
            )
        if np.any((self.expected > 0) & (self.expected < 2 * self.found.resolution)):
            said.append("Some classes are too rare for this verdict to see whether the model neglects them.")
        if not self.declared:
            assumed = "even" if np.ptp(self.expected) == 0 else "those that the source predicts"
            said.append(f"The shares were assumed to be {assumed}; --class-shares makes the verdict surer.")
        return said
