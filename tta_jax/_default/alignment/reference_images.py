"""Checking the reference images, and passing them through a model in batches."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from dp_jax._shared import isolated_sum
from tta_jax._core import microbatch
from tta_jax._core.parameters import Adapted, PyTree
from tta_jax._core.per_example_model import ApplyFn, PerExampleModel

LEAST, MOST = 64, 512
_BATCH = 32


@dataclasses.dataclass(frozen=True, eq=False)
class ReferenceImages:
    batches: list[PyTree]
    microbatch_size: int | None

    @classmethod
    def of(cls, images: PyTree, microbatch_size: int | None) -> Self:
        """Whole batches, each taken from all along `images`, which may be sorted by class."""
        images = jax.tree.map(np.asarray, images)
        counts = {x.shape[:1] for x in jax.tree.leaves(images)}
        if len(counts) != 1 or min(counts) < (LEAST,):
            raise ValueError(
                f"reference must be one batch of at least {LEAST} examples, as apply_fn takes them; "
                f"got the shape {jax.tree.map(np.shape, images)}"
            )
        (count,) = counts.pop()
        rows = np.linspace(0, count - 1, min(count, MOST) // _BATCH * _BATCH).round().astype(int)
        batches = [jax.tree.map(lambda x, rows=rows: x[rows], images) for rows in rows.reshape(_BATCH, -1).T]
        if not all(np.isfinite(x).all() for x in jax.tree.leaves(batches)):
            raise ValueError("reference holds a NaN or an infinity")
        return cls(batches, microbatch_size)

    def over_a_batch(self, per_example: Callable[..., Any], apply_fn: ApplyFn) -> Callable[..., Any]:
        """Compiles `per_example(model, adapted, example, *rest)` as `(params, adapted, batch, *rest)`."""

        @jax.jit
        def mapped(params: PyTree, adapted: Adapted, batch: PyTree, *rest: Any) -> Any:
            model = PerExampleModel(apply_fn, params)
            # Nothing is summed. This is for its microbatches, and its quick convolutions on a CPU.
            return isolated_sum(
                lambda example: (jnp.zeros(1), per_example(model, adapted, example, *rest)),
                lambda total, *_: total,
                (),
                batch,
                jnp.ones(_BATCH, bool),
                microbatch_size=microbatch.size_for(batch, self.microbatch_size),
            )[1]

        return mapped
