"""Noise multiplier to epsilon and back, ledgers and privacy statements. Never imports JAX."""

from accounting._epsilon.composition import composed_epsilon
from accounting._epsilon.events import GaussianSums, PoissonSteps, PureReleases
from accounting._epsilon.gaussian_sums import epsilon, noise_multiplier
from accounting._epsilon.poisson import poisson_epsilon, poisson_noise_multiplier
from accounting._epsilon.shuffling import shuffled_epsilon
from accounting._ledger.summary import ledger_state, set_budget
from accounting._plot import plot_epsilon
from accounting._statements.statement import explain

__all__ = [
    "GaussianSums",
    "PoissonSteps",
    "PureReleases",
    "composed_epsilon",
    "epsilon",
    "explain",
    "ledger_state",
    "noise_multiplier",
    "plot_epsilon",
    "poisson_epsilon",
    "poisson_noise_multiplier",
    "set_budget",
    "shuffled_epsilon",
]
