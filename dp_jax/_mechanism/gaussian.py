"""The objects that own a mechanism's settings, so that noise and epsilon cannot disagree."""

import dataclasses
import math
from typing import Generic

import numpy as np

import accounting
from _dp_io import checks
from accounting._shared import finite_tail, gaussian_sums
from dp_jax._gradients import groups, scales
from dp_jax._gradients.groups import ClipNorm
from dp_jax._mechanism import buffered_toeplitz
from dp_jax._mechanism.buffered_toeplitz import BufferedToeplitz


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Clipping(Generic[ClipNorm]):
    clip_norm: ClipNorm
    batch_size: int

    def __post_init__(self) -> None:
        checks.store(
            self,
            clip_norm=groups.checked(self.clip_norm),
            batch_size=checks.integer("batch_size", self.batch_size),
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class ClipOnly(_Clipping[ClipNorm]):
    """Per-example clipping without noise. It gives no privacy.

    Attributes:
        clip_norm: The largest L2 norm of one example's gradient, over all tensors together; or `ClipGroups`.
        batch_size: The constant divisor of one sum.
    """


@dataclasses.dataclass(frozen=True, kw_only=True)
class Gaussian(_Clipping[ClipNorm]):
    """Per-example clipping, with Gaussian noise on each sum.

    Attributes:
        clip_norm: The largest L2 norm of one example's gradient, over all tensors together; or `ClipGroups`.
        noise_multiplier: The noise's deviation on the sum, in clip norms. Zero gives no guarantee.
        batch_size: The constant divisor of one noisy sum, however many examples it holds.
        correlation: Makes much of the noise cancel over time, at the same epsilon for a record used once.
            With a number L in [0, 1), step t adds (n_t - L n_{t-1}) / sqrt(1 - L^2) (arXiv 2601.22334).
            A `BufferedToeplitz` cancels more in a long run.
        insecure_seed: Makes the noise repeatable, and so gives up the guarantee.
    """

    noise_multiplier: float
    correlation: float | BufferedToeplitz = 0.0
    insecure_seed: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.store(
            self,
            noise_multiplier=checks.non_negative("noise_multiplier", self.noise_multiplier),
            correlation=_checked_correlation(self.correlation),
        )
        if self.noise_multiplier:
            scales.checked("noise_multiplier", self.noise_multiplier)
        checks.seed("insecure_seed", self.insecure_seed)

    @classmethod
    def calibrate(
        cls,
        epsilon: float,
        *,
        delta: float,
        clip_norm: ClipNorm,
        batch_size: int,
        correlation: float | BufferedToeplitz = 0.0,
        adjacency: str = "replace_one",
        uses: int = 1,
        independent: bool = False,
    ) -> "Gaussian[ClipNorm]":
        """The mechanism with the least noise whose `epsilon`, given the same arguments, meets the target.

        Raises ValueError for a target that the noise's finite tails cannot honour: above about 48 at
        delta 1e-6, or with delta under 1e-14.
        """
        mu = finite_tail.mu_of(checks.positive("epsilon", epsilon), checks.probability("delta", delta))
        correlation = _checked_correlation(correlation)
        return cls(
            clip_norm=clip_norm,
            noise_multiplier=_sensitivity(correlation, adjacency, uses, independent) / mu,
            batch_size=batch_size,
            correlation=correlation,
        )

    def epsilon(
        self, *, delta: float, adjacency: str = "replace_one", uses: int = 1, independent: bool = False
    ) -> float:
        """The epsilon of all this mechanism's outputs together, for a record that appears `uses` times.

        Arguments are as in `accounting.epsilon`. With correlated noise, uses are never independent,
        whatever the caller declares. The noise's missing tail is counted in `delta`. The result is
        infinite if that tail exceeds `delta`, or if the noise is seeded or zero.
        """
        delta = checks.probability("delta", delta)
        shift = _sensitivity(self.correlation, adjacency, uses, independent)
        if self.insecure_seed is not None or not self.noise_multiplier:
            return math.inf
        return finite_tail.epsilon_of(shift / self.noise_multiplier, delta)

    def poisson_epsilon(self, *, delta: float, sampling_rate: float, steps: int, adjacency: str) -> float:
        """As `accounting.poisson_epsilon`, for a loop that draws secret Poisson samples of its own.

        The missing tail and a seed count as in `epsilon`. Correlated noise raises ValueError.
        """
        if _is_correlated(self.correlation):
            raise ValueError(
                "Poisson accounting needs independent noise; set correlation=0, or use epsilon(uses=...)"
            )
        query = accounting.PoissonSteps(
            noise_multiplier=self.noise_multiplier, sampling_rate=sampling_rate, steps=steps
        )
        left, shift = checks.probability("delta", delta), gaussian_sums.sensitivity(adjacency, 1, False)
        if self.insecure_seed is not None or not self.noise_multiplier:
            return math.inf
        left -= finite_tail.missing_tail(shift / self.noise_multiplier, query.steps)
        return accounting.composed_epsilon([query], delta=left, adjacency=adjacency) if left > 0 else math.inf


def deviation_of_sum(gaussian: Gaussian, weights: np.ndarray) -> float:
    """The noise's deviation, in clip norms, in a weighted sum of `private_mean`'s first outputs.

    `weights[t]` multiplies the mean that step t returns, counting from a new state. With groups, the
    unit is a group's clip norm over the root of its share.
    """
    spread = buffered_toeplitz.deviation_of_sum(buffered_toeplitz.of(gaussian.correlation), weights)
    return gaussian.noise_multiplier * spread / gaussian.batch_size


def _checked_correlation(correlation: float | BufferedToeplitz) -> float | BufferedToeplitz:
    if isinstance(correlation, BufferedToeplitz):
        return correlation
    if np.float32(checks.non_negative("correlation", correlation)) >= 1:
        raise ValueError(f"correlation must be less than 1 in float32, got {correlation!r}")
    return float(correlation)


def _is_correlated(correlation: float | BufferedToeplitz) -> bool:
    return bool(buffered_toeplitz.of(correlation).decays)


def _sensitivity(
    correlation: float | BufferedToeplitz, adjacency: str, uses: int, independent: bool
) -> float:
    return gaussian_sums.sensitivity(adjacency, uses, independent and not _is_correlated(correlation))
