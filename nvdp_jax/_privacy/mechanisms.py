"""A model's noise, and the privacy record that goes with each draw of it."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from _dp_io import checks
from _dp_io.privacy_record import Link as Link  # `__init__.pyi` can export only what this package holds
from _dp_io.privacy_record import PrivacyRecord as PrivacyRecord
from _dp_io.privacy_record import Shuffled as Shuffled
from accounting._shared import costs
from nvdp_jax._privacy import box, spherical_cap
from nvdp_jax._privacy.limits import Limits, Sampler, means
from nvdp_jax._privacy.posteriors import Posterior, Sample, noiseless
from nvdp_jax._privacy.releasing import certified_epsilon, release
from nvdp_jax._privacy.response import Response


class _Kind(NamedTuple):
    limits: type[Limits]
    calibrate: Callable[..., Limits]  # (epsilon, *, delta, slots, dim) to the limits that cost this epsilon
    default_slots: int = 1  # splitting epsilon over several components loses accuracy


_KINDS = {
    "cap": _Kind(spherical_cap.Cap, spherical_cap.calibrate),
    "gaussian": _Kind(box.Bounds, box.calibrate_bounds),
    "nvib": _Kind(box.Bounds, box.calibrate_with_ranges, default_slots=2),  # one would have no weights
}
RESPONSE = "response"  # it is no `_Kind`, because its limits depend on the task's classes
NAMES = (RESPONSE, *_KINDS)

_OPEN_TRAINING = (
    "the model's weights, the receiver's included",
    "rows used in training, even when they are released",
)
_PRIVATE_TRAINING = (
    "the model's weights, which have the guarantee under `training`; a row that was trained on and is "
    "released costs both epsilons and both deltas",
)
ORDER_OF_ROWS = "the number and order of the rows"
_NOT_COVERED = {
    "row": (
        "copies of a row, several rows from one person, and further releases of a row: "
        "each costs epsilon again",
        ORDER_OF_ROWS,
    ),
    "person": (
        "a person who appears under two ids, and further releases of a person: each costs epsilon again",
        f"{ORDER_OF_ROWS}, and each person's row count",
    ),
}
_OPERATOR = "warnings, scores and running times that the operator sees"
_LEAST_DIM, _MOST_DIM = 8, 128
_DIM_PER_EPSILON = 2  # with more dimensions, a cap's coordinates hold more noise than signal


@dataclasses.dataclass(frozen=True, kw_only=True)
class Mechanism:
    """The shape of a released row and the limits it is held to. Without limits there is no noise.

    With `max_rows`, the unit is a person, whose rows the caller must keep to that number.
    """

    slots: int
    dim: int
    limits: Limits | None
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

        By default a vector is long enough to tell `outputs` classes apart, if epsilon can carry that many.
        """
        kind = _KINDS[name]
        if dim is None:
            carried = _MOST_DIM if epsilon is None else math.ceil(min(_DIM_PER_EPSILON * epsilon, _MOST_DIM))
            dim = max(_LEAST_DIM, min(outputs - 1, carried))
        slots = checks.integer("slots", kind.default_slots if slots is None else slots)
        dim = checks.integer("dim", dim)
        if not kind.limits._pure or delta != 0:
            delta = checks.probability("delta", delta)
        if epsilon is None:
            return cls(slots=slots, dim=dim, limits=None)
        limits = kind.calibrate(epsilon, delta=delta, slots=slots, dim=dim)
        return cls(slots=slots, dim=dim, limits=limits, delta=0.0 if limits._pure else delta)

    @classmethod
    def response(
        cls, epsilon: float, classes: tuple[int, ...], *, slots: int | None = None, dim: int | None = None
    ) -> "Mechanism":
        """Randomised response on tasks with these numbers of classes. A row is no shorter than a cap's."""
        dim = max(_LEAST_DIM, sum(classes)) if dim is None else dim
        limits = Response(slots=1 if slots is None else slots, dim=dim, epsilon=epsilon, classes=classes)
        return cls(slots=limits.slots, dim=limits.dim, limits=limits)

    def per_person(self, max_rows: int) -> "Mechanism":
        """The mechanism that splits this one's epsilon over a person's rows."""
        limits = None if self.limits is None else self.limits._split(max_rows, delta=self.delta)
        return dataclasses.replace(self, limits=limits, max_rows=max_rows)

    def cost(self) -> costs.Cost:
        """What one release costs a row or a person."""
        assert self.limits
        return self.limits._cost(delta=self.delta).times(self.max_rows or 1)

    @property
    def name(self) -> str:
        return "none" if self.limits is None else self.limits._name

    @property
    def weighted(self) -> bool:
        """Whether a release holds `log_pi`."""
        return self.limits is not None and self.limits._weighted

    def squash(self, posterior: Posterior) -> Posterior:
        """Maps a network's output into the limits. Without limits, the means become unit vectors."""
        return spherical_cap.onto_sphere(posterior) if self.limits is None else self.limits._squash(posterior)

    def training_sampler(self, *, warm_up: bool = False) -> Sampler:
        """A differentiable stand-in for the release of a squashed posterior. A `warm_up` may get less noise.

        It is a pytree, so pass it to a compiled step as an ordinary argument.
        """
        return jax.tree_util.Partial(means) if self.limits is None else self.limits._sampler(warm_up=warm_up)

    def noiseless(self, posterior: Posterior) -> Sample:
        """The rows of a release that has no noise."""
        finite = jax.tree.map(jnp.nan_to_num, posterior)
        return noiseless(finite) if self.limits is None else self.limits._noiseless(finite)

    def unbiased(self, z: jax.Array | np.ndarray) -> np.ndarray:
        """Released z[N, K, d] as flat float64 rows whose expectation is what `noiseless` gives."""
        wide = np.asarray(z, np.float64)
        return (wide if self.limits is None else self.limits._unbiased(wide)).reshape(len(wide), -1)

    def clean_covariance(self, unbiased: np.ndarray) -> tuple[np.ndarray, float]:
        """From a projection's `unbiased` rows: their covariance without noise, and its mean squared error."""
        own_scale, floor = (1.0, 0.0) if self.limits is None else self.limits._second_moment()
        scale = np.where(np.kron(np.eye(self.slots), np.ones((self.dim, self.dim))), own_scale, 1.0)
        rows, mean = len(unbiased), unbiased.mean(axis=0)
        moment = unbiased.T @ unbiased / rows
        error = ((unbiased**2).T @ unbiased**2 / rows - moment**2) / (rows * scale**2)
        return (moment - floor * np.eye(len(mean))) / scale - np.outer(mean, mean), float(error.mean())

    def measured(self, posterior: Posterior) -> Posterior | None:
        """The posterior whose Rényi divergences are those of its releases, or None if there is none."""
        return None if self.limits is None else self.limits._measured(posterior)

    def to_dict(self) -> dict[str, Any]:
        settings = {"name": self.name, "slots": self.slots, "dim": self.dim}
        if self.max_rows is not None:
            settings["max_rows"] = self.max_rows
        if self.limits is not None:
            settings |= dataclasses.asdict(self.limits)
            if not self.limits._pure:
                settings["delta"] = self.delta
        return settings

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "Mechanism":
        slots, dim = checks.integer("slots", stored["slots"]), checks.integer("dim", stored["dim"])
        if stored["name"] == "none":
            return cls(slots=slots, dim=dim, limits=None)
        if stored["name"] not in (RESPONSE, *_KINDS):
            raise ValueError(f"unknown mechanism {stored['name']!r}")
        kind = Response if stored["name"] == RESPONSE else _KINDS[stored["name"]].limits
        limits = kind(**{field.name: stored[field.name] for field in dataclasses.fields(kind)})
        delta = 0.0 if limits._pure else checks.probability("delta", stored["delta"])
        return cls(slots=slots, dim=dim, limits=limits, delta=delta)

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
            return self.noiseless(posterior), record
        return release(posterior, self.limits, insecure_seed=insecure_seed), record
