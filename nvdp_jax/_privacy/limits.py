"""What every release mechanism provides. `Bounds`, `Cap` and `Response` are the subclasses of `Limits`."""

import abc
import dataclasses
from collections.abc import Callable
from typing import ClassVar, Self

import jax
import numpy as np

from _dp_io import checks
from accounting._shared import Cost, costs
from dp_jax._shared import HostRandom
from nvdp_jax._privacy.posteriors import Posterior, Sample, noiseless

PAPERS_ORDER = 1.1

# Draws a differentiable sample from a key and a posterior that is already within the limits.
Sampler = Callable[[jax.Array, Posterior], Sample]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Limits(abc.ABC):
    """The public settings of a release mechanism, from which alone its epsilon is computed.

    A model stores the fields as JSON. The methods start with an underscore because the subclasses are public,
    and users call `release`, `sample` and `certified_epsilon` instead.
    """

    slots: int
    dim: int

    _pure: ClassVar[bool]  # whether the guarantee holds with delta = 0

    @property
    @abc.abstractmethod
    def _name(self) -> str:
        """The mechanism's name in `mechanisms._KINDS`."""

    @property
    def _weighted(self) -> bool:
        """Whether a release holds `log_pi`."""
        return False

    @abc.abstractmethod
    def _epsilon(self, *, delta: float, releases: int) -> float:
        """The epsilon of so many releases of one row, rounded up."""

    @abc.abstractmethod
    def _cost(self, *, delta: float) -> Cost:
        """What one release adds to a ledger."""

    @abc.abstractmethod
    def _split(self, releases: int, *, delta: float) -> Self:
        """Noisier limits for the same means, whose `releases` together cost no more than one of these."""

    @abc.abstractmethod
    def _release(self, random: HostRandom, posterior: Posterior) -> Sample:
        """The private draw, in float64 on the host. The guarantee must hold for any values, NaN included."""

    @abc.abstractmethod
    def _clip(self, posterior: Posterior) -> Posterior:
        """The posterior that `_release` would add noise to, computed differentiably in JAX."""

    @abc.abstractmethod
    def _squash(self, posterior: Posterior) -> Posterior:
        """The last layer of our own network: a map into the limits that passes a gradient everywhere."""

    @abc.abstractmethod
    def _sampler(self, *, warm_up: bool = False) -> Sampler:
        """Draws with the distribution of `_release`, or with less noise if that helps a `warm_up`.

        It is a `jax.tree_util.Partial`, so a compiled step takes it as an argument and compiles only once.
        """

    def _noiseless(self, posterior: Posterior) -> Sample:
        """What `--no-privacy` releases for a posterior that is within the limits."""
        return noiseless(posterior)

    def _unbiased(self, z: np.ndarray) -> np.ndarray:
        """Released vectors, corrected so that their expectation is the z of `_noiseless`."""
        return z

    def _second_moment(self) -> tuple[float, float]:
        """(a, b), where a component x of `_unbiased` with mean u has E[x x^T] = a u u^T + b I.

        Only the mechanisms that can release a projection need it.
        """
        raise NotImplementedError

    def _measured(self, posterior: Posterior) -> Posterior | None:
        """The posterior whose Rényi divergences are those of its releases, or None if there is none."""
        return None


@dataclasses.dataclass(frozen=True, kw_only=True)
class PureLimits(Limits):
    """A mechanism whose own setting is its epsilon, with delta 0."""

    epsilon: float

    _pure = True

    def _epsilon(self, *, delta: float, releases: int) -> float:
        return self._cost(delta=delta).times(releases).epsilon

    def _cost(self, *, delta: float) -> Cost:
        return Cost(epsilon=self.epsilon)

    def _split(self, releases: int, *, delta: float) -> Self:
        return dataclasses.replace(self, epsilon=costs.share(self.epsilon, releases))


def means(key: jax.Array, posterior: Posterior) -> Sample:
    """The `Sampler` that adds no noise."""
    return Sample(posterior.mean)


def check_limits(limits: object) -> None:
    if not isinstance(limits, Limits):
        raise ValueError(f"expected a Bounds or a Cap, got {type(limits).__name__}")


def check_order(order: object) -> float:
    if (checked := checks.number("order", order)) <= 1:
        raise ValueError(f"order must be greater than 1, got {order!r}")
    return checked


def round_to_grid(values: np.ndarray, grid: float) -> np.ndarray:
    """Keeps the input out of a release's low bits."""
    return np.rint(values / grid) * grid + 0.0  # adding 0 turns -0 into 0
