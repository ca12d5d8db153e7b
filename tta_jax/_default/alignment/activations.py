"""Reading the outputs of a model's adapted layers, with no help from the model.

A normalisation layer ends by adding a vector of parameters to a value that depends on the example. That
shows in the traced program, whichever library built the model. Layers inside a loop or `jax.checkpoint` are
not seen.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from dp_jax._shared import inline_jit_calls, values_of, widen
from tta_jax._core.parameters import Adapted, PyTree
from tta_jax._core.per_example_model import PerExampleModel

_LEAST_VARIANCE = 1e-12  # keeps the gradient of a constant channel's deviation finite


def statistics(
    model: PerExampleModel, adapted: Adapted, example: PyTree
) -> tuple[list[jax.Array], jax.Array]:
    """For each adapted layer, its channels' means and deviations over one example; and the logits."""
    program = jax.make_jaxpr(model.logits)(adapted, example)
    program = program.replace(jaxpr=inline_jit_calls(program.jaxpr))
    if not (axes := _layer_outputs(program.jaxpr, len(adapted))):
        raise ValueError(
            "reference images are compared with the stream wherever the model adds an adapted bias, but it "
            "adds none outside a loop or jax.checkpoint; adapt some biases too, or leave the images out"
        )
    logits, *outputs = values_of([*program.jaxpr.outvars, *axes], program, (adapted, example))
    return list(map(_moments, outputs, axes.values())), logits


def _layer_outputs(jaxpr: Any, parameters: int) -> dict[Any, int]:
    """The sums of a bias and an activation, each with its axis of channels.

    The program's first inputs are the adapted `parameters`, and the rest are the example.
    """
    from_example = set(jaxpr.invars[parameters:])
    # The values that are made of adapted vectors and constants alone, each with its axis of channels.
    vectors = {value: axis for value in jaxpr.invars[:parameters] if (axis := _only_axis(value)) is not None}
    outputs = {}
    for equation in jaxpr.eqns:
        operands = [atom for atom in equation.invars if not isinstance(atom, core.Literal)]
        vector = next((atom for atom in operands if atom in vectors), None)
        if from_example.intersection(operands):
            from_example.update(equation.outvars)
            if vector is not None and equation.primitive.name == "add":
                outputs[equation.outvars[0]] = vectors[vector]
        elif vector is not None:
            for result in equation.outvars:
                if (axis := _axis_after(equation, vector, vectors[vector], result)) is not None:
                    vectors[result] = axis
    return outputs


def _axis_after(equation: Any, operand: Any, axis: int, result: Any) -> int | None:
    if equation.primitive.name == "broadcast_in_dim":
        return int(equation.params["broadcast_dimensions"][axis])
    return axis if result.aval.shape == operand.aval.shape else _only_axis(result)


def _only_axis(value: Any) -> int | None:
    long = [axis for axis, length in enumerate(value.aval.shape) if length > 1]
    return long[0] if len(long) == 1 else None


def _moments(output: jax.Array, axis: int) -> jax.Array:
    """The channels' means and then, unless the layer sees a single position, their deviations."""
    positions = jnp.moveaxis(widen(output), axis, -1).reshape(-1, output.shape[axis])
    mean = positions.mean(axis=0)
    if len(positions) == 1:
        return mean
    return jnp.concatenate([mean, jnp.sqrt(jnp.mean((positions - mean) ** 2, axis=0) + _LEAST_VARIANCE)])
