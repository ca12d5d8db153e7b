"""A model's noise, and the privacy record that goes with each draw of it."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from _dp_io import checks
from _dp_io.privacy_record import PrivacyRecord
from accounting._shared import costs
from nvdp_jax._privacy import certificate
from nvdp_jax._privacy.certificate import calibrate_bounds, certified_epsilon
from nvdp_jax._privacy.limits import Bounds, Cap
from nvdp_jax._privacy.posteriors import Posterior, Sample, noiseless
from nvdp_jax._privacy.releasing import release

NAMES = ("cap", "gaussian", "nvib")
_OPEN_TRAINING = (
    "the model's weights, the receiver's included",
    "rows used in training, even when they are released",
)
_PRIVATE_TRAINING = (
    "the model's weights, which have the guarantee under `training`; a row that was trained on and is "
    "released costs both epsilons and both deltas",
)
_NOT_COVERED = {
    "row": (
        "copies of a row, several rows from one person, and further releases of a row: "
        "each costs epsilon again",
        "the number and order of the rows",
    ),
    "person": (
        "a person who appears under two ids, and further releases of a person: each costs epsilon again",
        "the number and order of the rows, and each person's row count",
    ),
}
_OPERATOR = "warnings, scores and running times that the operator sees"
# Deviations and pseudo-counts that vary cost epsilon, and the means must keep this share of their norm.
_NVIB_KEPT_NORM = 0.85
_LEAST_DIM, _MOST_DIM = 8, 128
_DIM_PER_EPSILON = 2  # past this, a cap's coordinates hold more noise than signal


@dataclasses.dataclass(frozen=True, kw_only=True)
class Mechanism:
    """The shape of a released row and the limits it is held to. Without limits there is no noise.

    With `max_rows`, the unit is a person, whose rows the caller must keep to that number.
    """

    slots: int
    dim: int
    limits: Bounds | Cap | None
    delta: float = 0.0
    max_rows: int | None = None

    @classmethod
    def calibrate(
        cls,
        name: str,
        epsilon: float | None,
        *,
        delta: float,
        slots: int | None,
        dim: int | None,
        outputs: int = 1,
    ) -> "Mechanism":
        """The mechanism `name` at `epsilon`, or one without noise if `epsilon` is None.

        By default a vector is long enough to set `outputs` values apart, if epsilon can carry that many.
        """
        if slots is None:
            # Splitting epsilon over slots loses accuracy, but a lone slot has no Dirichlet weights.
            slots = 2 if name == "nvib" else 1
        if dim is None:
            carried = _MOST_DIM if epsilon is None else math.ceil(min(_DIM_PER_EPSILON * epsilon, _MOST_DIM))
            dim = max(_LEAST_DIM, min(outputs - 1, carried))
        slots, dim = checks.integer("slots", slots), checks.integer("dim", dim)
        if name != "cap" or delta != 0:
            delta = checks.probability("delta", delta)
        if epsilon is None:
            return cls(slots=slots, dim=dim, limits=None)
        if name == "cap":
            return cls(slots=slots, dim=dim, limits=Cap(slots=slots, dim=dim, epsilon=epsilon))
        bounds = calibrate_bounds(epsilon, delta=delta, slots=slots, dim=dim)
        if name == "nvib":
            bounds = _widened(bounds, epsilon, delta)
        return cls(slots=slots, dim=dim, limits=bounds, delta=delta)

    def per_person(self, max_rows: int) -> "Mechanism":
        """The mechanism that splits this one's epsilon over a person's rows."""
        limits = self.limits
        if isinstance(limits, Cap):
            limits = dataclasses.replace(limits, epsilon=costs.share(limits.epsilon, max_rows))
        elif limits is not None and max_rows > 1:
            limits = certificate.noisier(limits, delta=self.delta, releases=max_rows)
        return dataclasses.replace(self, limits=limits, max_rows=max_rows)

    def cost(self) -> costs.Cost:
        """What one release costs a row or a person."""
        assert self.limits
        return certificate.cost(self.limits, delta=self.delta).times(self.max_rows or 1)

    @property
    def name(self) -> str:
        if not isinstance(self.limits, Bounds):
            return "none" if self.limits is None else "cap"
        return "gaussian" if self.limits.std[0] == self.limits.std[1] and not self.weighted else "nvib"

    @property
    def weighted(self) -> bool:
        """Whether a release holds `log_pi`."""
        return isinstance(self.limits, Bounds) and self.limits.alpha is not None

    def to_dict(self) -> dict[str, Any]:
        settings = {"name": self.name, "slots": self.slots, "dim": self.dim}
        if self.max_rows is not None:
            settings["max_rows"] = self.max_rows
        if self.limits is not None:
            settings |= dataclasses.asdict(self.limits)
        return settings | ({"delta": self.delta} if isinstance(self.limits, Bounds) else {})

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "Mechanism":
        shape = {key: checks.integer(key, stored[key]) for key in ("slots", "dim")}
        if stored["name"] == "none":
            return cls(**shape, limits=None)
        if stored["name"] == "cap":
            return cls(**shape, limits=Cap(**shape, epsilon=stored["epsilon"]))
        if stored["name"] not in NAMES:
            raise ValueError(f"unknown mechanism {stored['name']!r}")
        bounds = Bounds(**shape, mean_norm=stored["mean_norm"], std=stored["std"], alpha=stored["alpha"])
        return cls(**shape, limits=bounds, delta=checks.probability("delta", stored["delta"]))

    def record(
        self, *, no_privacy: bool = False, seeded: bool = False, training: PrivacyRecord | None = None
    ) -> PrivacyRecord:
        """The guarantee of one release, computed from the limits each time."""
        settings, unit = self.to_dict(), "row" if self.max_rows is None else "person"
        not_covered = [
            *(_PRIVATE_TRAINING if training and training.private else _OPEN_TRAINING),
            *_NOT_COVERED[unit],
            _OPERATOR,
        ]
        epsilon = math.inf
        if no_privacy or self.limits is None:
            settings = dataclasses.replace(self, limits=None).to_dict()
            not_covered.insert(0, "everything: no noise is added")
        elif seeded:
            not_covered.insert(0, "everything: the run was seeded, so its noise can be repeated")
        else:
            epsilon = certified_epsilon(self.limits, delta=self.delta, releases=self.max_rows or 1)
        return PrivacyRecord(
            epsilon=epsilon,
            delta=self.delta,
            adjacency="replace_one",
            unit=unit,
            mechanism=settings,
            not_covered=tuple(not_covered),
            training=training,
        )

    def draw(
        self,
        posterior: Posterior,
        *,
        no_privacy: bool,
        insecure_seed: int | None,
        training: PrivacyRecord | None = None,
    ) -> tuple[Sample, PrivacyRecord]:
        """A release of `posterior` together with its record, so that the two cannot disagree."""
        record = self.record(no_privacy=no_privacy, seeded=insecure_seed is not None, training=training)
        if no_privacy or self.limits is None:
            return noiseless(jax.tree.map(jnp.nan_to_num, posterior)), record
        return release(posterior, self.limits, insecure_seed=insecure_seed), record


def _widened(fixed: Bounds, epsilon: float, delta: float) -> Bounds:
    """The box at the same epsilon whose ranges are halved until they leave the means their share."""
    for width in (0.1 / 2**halvings for halvings in range(20)):
        alpha = (1 - 2 * width, 1.0) if fixed.slots > 1 else None
        ranged = dataclasses.replace(
            fixed, mean_norm=_NVIB_KEPT_NORM * fixed.mean_norm, std=(1.0, 1 + width), alpha=alpha
        )
        if certified_epsilon(ranged, delta=delta) <= epsilon:
            return calibrate_bounds(
                epsilon, delta=delta, slots=fixed.slots, dim=fixed.dim, std=ranged.std, alpha=alpha
            )
    raise ValueError(
        f"epsilon {epsilon:g} at delta {delta:g} leaves no room for the nvib mechanism's ranges; "
        "raise epsilon, lower delta, or use the cap or gaussian mechanism"
    )
