"""Noticing a model that uses its batch's own statistics, as batch normalisation does in training mode.

Adaptation gives the model one example at a time, so such a model runs without an error but computes
something else. It is found by tracing alone, which reads no data and adds nothing to the compiled step.
"""

import warnings
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.interpreters import partial_eval

from tta_jax._core import parameters
from tta_jax._core.parameters import PyTree
from tta_jax._core.per_example_model import PerExampleModel

_PRIMES = (11, 13, 17, 19, 23, 29, 31, 37, 41, 43)


def warn_if_used(model: PerExampleModel, inputs: PyTree) -> None:
    """Only the shapes and types of `inputs` are read."""
    # A prime batch size that divides no other axis can be recognised after any reshape or transpose.
    lengths = {length for x in jax.tree.leaves(model.params) for length in np.shape(x)}
    lengths |= {length for x in jax.tree.leaves(inputs) for length in np.shape(x)[1:]}
    sizes = [size for size in _PRIMES if all(length % size for length in lengths - {0})]
    # A hidden feature map may still have the first size by chance, so a second size confirms the finding.
    if sizes and all(_sums_over_the_batch(model, inputs, size) for size in sizes[:2]):
        warnings.warn(
            "apply_fn averages over its batch, as batch normalisation does in training mode. Adaptation "
            "calls it on one example at a time, so those are the statistics of a single example and the "
            "logits are not the model's. Make apply_fn use the stored statistics: use_running_average=True "
            "in linen, model.eval() in NNX, or is_training=False in Haiku.",
            stacklevel=5,
        )


def _sums_over_the_batch(model: PerExampleModel, inputs: PyTree, size: int) -> bool:
    """Whether the logits of `size` examples depend on a sum that drops the batch axis and keeps another."""

    def forward(batch: PyTree) -> jax.Array:
        # `merge` builds a new tree, so a layer that updates its statistics in place leaves the user's alone.
        return model.apply_fn(parameters.merge(model.params, {}), batch)

    batch = jax.tree.map(lambda x: jax.ShapeDtypeStruct((size, *np.shape(x)[1:]), jnp.result_type(x)), inputs)
    try:
        program = jax.make_jaxpr(forward)(batch).jaxpr
    except Exception:  # a model may take only a batch of one, or read values; the step reports real mistakes
        return False
    # Statistics that only go into a metric, or into updates that are thrown away, do no harm.
    program, _ = partial_eval.dce_jaxpr(program, [True] * len(program.outvars))
    return any(before % size == 0 and after % size != 0 and after > 1 for before, after in _sums(program))


def _sums(program: Any) -> Iterator[tuple[int, int]]:
    """The number of elements before and after each sum, at any depth of a jaxpr."""
    for equation in program.eqns:
        if equation.primitive.name in ("reduce_sum", "psum"):  # the second sums over a named `vmap` axis
            yield equation.invars[0].aval.size, equation.outvars[0].aval.size
        for inner in core.jaxprs_in_params(equation.params):
            yield from _sums(inner)
