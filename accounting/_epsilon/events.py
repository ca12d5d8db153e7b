"""Descriptions of the mechanisms that one record may pass through."""

import dataclasses

from _dp_io import checks
from accounting._epsilon import gaussian_sums


@dataclasses.dataclass(frozen=True, kw_only=True)
class GaussianSums:
    """Noisy sums that hold the record `uses` times. The fields are as in `epsilon`."""

    noise_multiplier: float
    uses: int = 1
    independent: bool = False

    def __post_init__(self) -> None:
        gaussian_sums.sensitivity("replace_one", self.uses, self.independent)  # checks these two fields
        noise = checks.non_negative("noise_multiplier", self.noise_multiplier)
        checks.store(self, noise_multiplier=noise, uses=int(self.uses))


@dataclasses.dataclass(frozen=True, kw_only=True)
class PoissonSteps:
    """Noisy sums over secret Poisson samples. The fields are as in `poisson_epsilon`."""

    noise_multiplier: float
    sampling_rate: float
    steps: int

    def __post_init__(self) -> None:
        checks.store(
            self,
            noise_multiplier=checks.non_negative("noise_multiplier", self.noise_multiplier),
            sampling_rate=checks.positive("sampling_rate", self.sampling_rate),
            steps=checks.integer("steps", self.steps),
        )
        if self.sampling_rate > 1:
            raise ValueError(f"sampling_rate must be at most 1, got {self.sampling_rate!r}")


@dataclasses.dataclass(frozen=True, kw_only=True)
class PureReleases:
    """`uses` independent outputs, each with this epsilon and a delta of 0 under the adjacency asked about."""

    epsilon: float
    uses: int = 1

    def __post_init__(self) -> None:
        checks.store(
            self, epsilon=checks.positive("epsilon", self.epsilon), uses=checks.integer("uses", self.uses)
        )


Event = GaussianSums | PoissonSteps | PureReleases
