"""The verdict as users see it."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal, Self

import msgspec

Outcome = Literal["better", "unclear", "worse"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Verdict:
    """Whether a model looks better than its source, judged without labels.

    All of it comes from one noisy sum, so the run's guarantee covers it. It is evidence, not proof. The
    figures from `changed` on are shares, and are None if too few records were usable to estimate them.

    Attributes:
        outcome: "better", "unclear" or "worse".
        reasons: Why, in plain sentences.
        records: How many records the verdict drew on, usable or not.
        declared_shares: Whether the share of each class was declared, rather than assumed.
        usable: The share of those records that were admitted, could be read, and gave finite logits.
        changed: How often the two models predict differently. Accuracy cannot differ by more.
        agreement: How often the model keeps its prediction when an image is slightly moved, corrected
            for chance: about 0 for a model that ignores the image, and near 1 if it always does keep it.
        source_agreement: The same for the source.
        misplaced: The share of the model's predictions for which the classes' shares leave no room.
        source_misplaced: The same for the source.
        evidence: The changes in `agreement` and `misplaced`, weighed together; positive for the model.
        threshold: How far from zero the evidence must be to count.
        starved: The classes that the model predicts less than half as often as both the source and their
            share.
    """

    outcome: Outcome
    reasons: tuple[str, ...]
    records: int
    declared_shares: bool
    usable: float | None = None
    changed: float | None = None
    agreement: float | None = None
    source_agreement: float | None = None
    misplaced: float | None = None
    source_misplaced: float | None = None
    evidence: float | None = None
    threshold: float | None = None
    starved: tuple[str, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        """The verdict in JSON's types."""
        return dataclasses.asdict(self) | {"reasons": list(self.reasons), "starved": list(self.starved)}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        """Undoes `to_dict`. Raises ValueError if `stored` is not a verdict."""
        try:
            return msgspec.convert(stored, cls)
        except msgspec.ValidationError as error:
            raise ValueError(f"this is not a verdict: {error}") from None
