"""The adaptation methods, each a description of one example's loss, weight and filter."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient

from _dp_io import checks
from tta_jax._core import objectives, parameters
from tta_jax._core.parameters import Adapted

PyTree = Any

_RELIABLE = 0.4  # E0 / ln K
_LEAST_DROP = 0.2


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Method:
    """What `adapter` needs to know of a method. Make one with `tent`, `eata`, `sar`, `deyo` or `come`."""

    loss: Callable[[jax.Array], jax.Array] = objectives.entropy
    margin: float | None = None  # the filter keeps a loss under margin * ln K
    weighted: bool = False
    grid: int | None = None
    rho: float | None = None
    diverse: bool = False
    penalty: Adapted | None = dataclasses.field(default=None, repr=False)  # 2 beta F

    def score(self, logits: jax.Array, shuffled_logits: jax.Array | None) -> tuple[jax.Array, jax.Array]:
        """One example's weighted loss, and whether it passes the filters that look at it alone."""
        loss, log_classes = self.loss(logits), objectives.log_classes(logits)
        keep = loss < (jnp.inf if self.margin is None else self.margin * log_classes)
        weight = jnp.exp(_RELIABLE * log_classes - loss) if self.weighted else 1.0
        if shuffled_logits is not None:
            drop = objectives.confidence_drop(logits, shuffled_logits)
            keep, weight = keep & (drop > _LEAST_DROP), weight + jnp.exp(drop)
        return stop_gradient(weight) * loss, keep

    def penalised(self, gradient: Adapted, adapted: Adapted, source: Adapted) -> Adapted:
        """Adds the gradient of EATA's penalty, which reads no private data and so needs no noise."""
        if (penalty := self.penalty) is None:
            return gradient
        if missing := gradient.keys() - penalty.keys():
            raise ValueError(f"fisher has no entry for the trainable parameter {min(missing)}")
        return {name: g + penalty[name] * (adapted[name] - source[name]) for name, g in gradient.items()}


def tent() -> Method:
    """Tent (arXiv 2006.10726): minimise the entropy of every prediction."""
    return Method()


def come() -> Method:
    """COME (arXiv 2410.10894): Tent with an entropy that does not reward ever larger logits."""
    return Method(loss=objectives.opinion_entropy)


def sar(*, rho: float = 0.05) -> Method:
    """SAR (arXiv 2302.12400): take the entropy's gradient a distance `rho` uphill.

    The private form finds uphill from the previous noisy gradient, and has no filter and no recovery.
    """
    return Method(margin=_RELIABLE, rho=checks.non_negative("rho", rho))


def eata(*, fisher: PyTree = None, beta: float = 2000.0) -> Method:
    """EATA (arXiv 2204.02610): weigh confident examples more, and hold important parameters in place.

    Args:
        fisher: Each parameter's importance, shaped like the parameters (frozen ones may be left out), from
            `fisher_information`. It must come from public data. Without it there is no penalty.
        beta: The penalty is beta * sum(fisher * (adapted - source)^2).
    """
    beta = checks.non_negative("beta", beta)
    penalty = None if fisher is None else {n: 2 * beta * f for n, f in parameters.by_name(fisher).items()}
    return Method(margin=_RELIABLE, weighted=True, diverse=True, penalty=penalty)


def deyo(*, come: bool = False, grid: int = 4) -> Method:
    """DeYO (arXiv 2403.07366): favour predictions that shuffling `grid` x `grid` tiles would destroy.

    With `come`, COME's entropy replaces the ordinary one. Inputs must be images [B, H, W, C].
    """
    loss = objectives.opinion_entropy if come else objectives.entropy
    return Method(loss=loss, margin=0.5, weighted=True, grid=checks.integer("grid", grid, least=2))
