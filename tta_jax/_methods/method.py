"""What `adapter` needs to know of a method: one example's loss, and any weight, filter or penalty."""

import dataclasses
from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient

from tta_jax._core import class_scores
from tta_jax._core.parameters import Adapted, PyTree
from tta_jax._core.per_example_model import PerExampleModel
from tta_jax._methods import tile_shuffle

RELIABLE_ENTROPY = 0.4  # EATA's threshold E0, as a share of the greatest entropy ln K
_LEAST_CONFIDENCE_DROP = 0.2  # DeYO's threshold


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Method:
    """A loss to minimise at test time. `adapter` runs it with privacy, with clipping alone, or plainly.

    >>> import jax, tta_jax
    >>> gini = tta_jax.Method(loss=lambda logits: 1 - (jax.nn.softmax(logits) ** 2).sum())

    The guarantee holds for any loss, because each example's gradient is clipped. An example whose gradient is
    not finite contributes zero. `tent`, `eata`, `sar`, `deyo` and `come` return the published methods.

    Attributes:
        loss: Maps one example's logits [K], as the model gives them, to a scalar. It must be a pure JAX
            function, and must not close over private data.
    """

    loss: Callable[[jax.Array], jax.Array]

    def __post_init__(self) -> None:
        if not callable(self.loss):
            raise ValueError(f"loss must be a function from logits [K] to a scalar, got {self.loss!r}")


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class FullMethod(Method):
    """A loss together with the further parts that the published methods use."""

    margin: float | None = None  # without privacy, only a loss under margin * ln K is kept
    weighted: bool = False  # EATA's weight, which favours confident examples
    grid: int | None = None  # DeYO's tiles along each side
    rho: float | None = None  # SAR's distance uphill
    diverse: bool = False  # without privacy, EATA drops predictions that resemble earlier ones
    penalty: Adapted | None = dataclasses.field(default=None, repr=False)  # EATA's 2 beta F

    @classmethod
    def of(cls, method: Method) -> Self:
        return method if isinstance(method, cls) else cls(loss=method.loss)

    def evaluate(
        self, model: PerExampleModel, adapted: Adapted, example: PyTree, key: jax.Array
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """One example's weighted loss, whether it passes the filters, and its logits."""
        logits, shuffled_logits = model.logits(adapted, example), None
        if self.grid is not None:
            shuffled = tile_shuffle.shuffle_tiles(key, example, self.grid)
            shuffled_logits = model.logits(stop_gradient(adapted), shuffled)
        return *self.score(logits, shuffled_logits), logits

    def score(self, logits: jax.Array, shuffled_logits: jax.Array | None) -> tuple[jax.Array, jax.Array]:
        """One example's weighted loss, and whether it passes the filters that look at it alone."""
        loss, log_classes = self.loss(logits), class_scores.log_classes(logits)
        if getattr(loss, "shape", None) != () or not jnp.issubdtype(loss.dtype, jnp.floating):
            raise ValueError(f"a method's loss must return one float scalar, got {loss!r}")
        keep = loss < (jnp.inf if self.margin is None else self.margin * log_classes)
        weight = jnp.exp(RELIABLE_ENTROPY * log_classes - loss) if self.weighted else 1.0
        if shuffled_logits is not None:
            drop = tile_shuffle.confidence_drop(logits, shuffled_logits)
            keep, weight = keep & (drop > _LEAST_CONFIDENCE_DROP), weight + jnp.exp(drop)
        return stop_gradient(weight) * loss, keep

    def penalised(self, gradient: Adapted, adapted: Adapted, source: Adapted) -> Adapted:
        """Adds the gradient of EATA's penalty, which reads no private data and so needs no noise."""
        if (penalty := self.penalty) is None:
            return gradient
        if missing := gradient.keys() - penalty.keys():
            raise ValueError(f"fisher has no entry for the trainable parameter {min(missing)}")
        return {name: g + penalty[name] * (adapted[name] - source[name]) for name, g in gradient.items()}
