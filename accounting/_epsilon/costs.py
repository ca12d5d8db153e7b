"""What one record has spent, in the three parts that each compose by addition."""

import math
from fractions import Fraction
from typing import NamedTuple

from accounting._epsilon import finite_tail, gaussian_curve

# In floats, three times 0.1 is more than 0.3. A total may pass its limit by these fractions of it.
_EPSILON_SLACK, _DELTA_SLACK = 1e-8, 1e-12


def rounded_up(exact: Fraction) -> float:
    """The least float that is not below `exact`."""
    nearest = float(exact)
    return nearest if nearest >= exact else math.nextafter(nearest, math.inf)


def share(total: float, parts: int) -> float:
    """The greatest float of which `parts` do not exceed `total`."""
    return -rounded_up(-Fraction(total) / parts)


def add_up(first: float, second: float) -> float:
    """The sum, rounded up."""
    if math.isinf(first + second):
        return math.inf
    return rounded_up(Fraction(first) + Fraction(second))


class Cost(NamedTuple):
    """Gaussian outputs are together sqrt(mu_squared)-GDP (arXiv 1905.02383). Others add epsilon and delta."""

    mu_squared: float = 0.0
    epsilon: float = 0.0
    delta: float = 0.0

    def plus(self, other: "Cost") -> "Cost":
        return Cost(*map(add_up, self, other))

    def times(self, uses: int) -> "Cost":
        """For `uses` outputs with independent noise."""
        return Cost(*(rounded_up(uses * Fraction(part)) for part in self))

    def or_else(self, other: "Cost") -> "Cost":
        """For a record that pays one of the two, but not both."""
        return Cost(*map(max, self, other))

    def epsilon_at(self, delta: float) -> float:
        """The whole epsilon, rounded up; infinite if `delta` is used up."""
        if not self.mu_squared:
            return self.epsilon if self.delta <= delta * (1 + _DELTA_SLACK) else math.inf
        if self.delta >= delta:
            return math.inf
        return add_up(self.epsilon, gaussian_curve.epsilon_of(math.sqrt(self.mu_squared), delta - self.delta))

    def fits(self, budget: float, delta: float) -> bool:
        """Whether `epsilon_at(delta)` is within `budget`, without the search."""
        left = budget * (1 + _EPSILON_SLACK) - self.epsilon
        if left < 0 or not self.mu_squared or self.delta >= delta:
            return left >= 0 and math.isfinite(self.epsilon_at(delta))
        return gaussian_curve.log_delta(left, math.sqrt(self.mu_squared)) <= math.log(delta - self.delta)


class Price(NamedTuple):
    """What one run costs a record that it uses once.

    In a `summed` run, such as an adaptation, a record's uses may share their noise, so their mu adds. Its
    noise comes from `dp_jax.Gaussian`, whose missing tail is charged to delta. Otherwise each use is an
    output of its own.
    """

    once: Cost
    summed: bool = False

    @classmethod
    def of_sums(cls, noise_multiplier: float) -> "Price":
        """For replacing one record in a stream of noisy sums."""
        mu = 2 / noise_multiplier
        return cls(Cost(mu_squared=mu * mu), summed=True)  # the curve's margin covers this rounding

    def cost(self, uses: int = 1) -> Cost:
        """What a record pays if the run uses it `uses` times."""
        if not self.summed:
            return self.once.times(uses)
        shift = self.once.times(uses * uses)
        return shift._replace(delta=finite_tail.missing_tail(math.sqrt(shift.mu_squared)))
