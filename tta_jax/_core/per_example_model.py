"""A user's model as adaptation sees it: a function of the adapted parameters and one example."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp

from dp_jax._shared import widen
from tta_jax._core import parameters
from tta_jax._core.parameters import Adapted, PyTree

ApplyFn = Callable[[PyTree, PyTree], jax.Array]


@dataclasses.dataclass(frozen=True)
class PerExampleModel:
    apply_fn: ApplyFn
    params: PyTree

    def logits(self, adapted: Adapted, example: PyTree) -> jax.Array:
        """One example's logits [K], from a batch of one, so that no layer can mix examples."""
        logits = self.apply_fn(
            parameters.merge(self.params, adapted), jax.tree.map(lambda x: x[None], example)
        )
        if getattr(logits, "ndim", None) not in (1, 2) or len(logits) != 1:
            raise ValueError(
                f"apply_fn must return logits [B, K], got {jax.tree.map(jnp.shape, logits)} for B = 1"
            )
        return widen(logits.reshape(-1))

    def source(self, adapted: Adapted) -> Adapted:
        """The values from which `adapted` started."""
        return {
            name: widen(leaf) for name, leaf in parameters.by_name(self.params).items() if name in adapted
        }
