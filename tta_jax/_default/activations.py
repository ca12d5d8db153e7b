"""Reading the outputs of a model's adapted layers, with no help from the model.

A normalisation layer ends by adding a vector of parameters to a value that depends on the example. That
shows in the traced program, whichever library built the model. Layers are not seen inside a loop,
`jax.checkpoint`, or a jitted function that closes over an array.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core

from dp_jax._shared import inline_jit_calls, values_of, widen
from tta_jax._core.parameters import Adapted, PyTree
from tta_jax._core.per_example_model import PerExampleModel


class Layer(NamedTuple):
    """One adapted layer's values for one example, each as [positions, channels]."""

    before_bias: jax.Array
    output: jax.Array


def layers(model: PerExampleModel, adapted: Adapted, example: PyTree) -> tuple[list[Layer], jax.Array]:
    """The adapted layers, in the order in which the model runs them; and the logits."""
    try:
        program = jax.make_jaxpr(model.logits)(adapted, example)
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):  # outside `jit`, a model may read values
        return [], model.logits(adapted, example)
    program = program.replace(jaxpr=inline_jit_calls(program.jaxpr))
    additions = _bias_additions(program.jaxpr, len(adapted))
    wanted = [value for before, after, _ in additions for value in (before, after)]
    logits, *values = values_of([*program.jaxpr.outvars, *wanted], program, (adapted, example))
    return [
        Layer(_by_position(before, axis), _by_position(after, axis))
        for before, after, (_, _, axis) in zip(values[::2], values[1::2], additions, strict=True)
    ], logits


def _bias_additions(jaxpr: Any, parameters: int) -> list[tuple[Any, Any, int]]:
    """For each sum of an activation and a bias: the activation, the sum and their axis of channels.

    The program's first inputs are the adapted `parameters`, and the rest are the example.
    """
    from_example = set(jaxpr.invars[parameters:])
    # The values that are made of adapted vectors and constants alone, each with its axis of channels.
    vectors = {value: axis for value in jaxpr.invars[:parameters] if (axis := _only_axis(value)) is not None}
    additions = []
    for equation in jaxpr.eqns:
        operands = [atom for atom in equation.invars if not isinstance(atom, core.Literal)]
        vector = next((atom for atom in operands if atom in vectors), None)
        if activations := from_example.intersection(operands):
            from_example.update(equation.outvars)
            if vector is not None and equation.primitive.name == "add":
                before, after = activations.pop(), equation.outvars[0]
                if before.aval.shape == after.aval.shape:
                    additions.append((before, after, vectors[vector]))
        elif vector is not None:
            for result in equation.outvars:
                if (axis := _axis_after(equation, vector, vectors[vector], result)) is not None:
                    vectors[result] = axis
    return additions


def _axis_after(equation: Any, operand: Any, axis: int, result: Any) -> int | None:
    if equation.primitive.name == "broadcast_in_dim":
        return int(equation.params["broadcast_dimensions"][axis])
    return axis if result.aval.shape == operand.aval.shape else _only_axis(result)


def _only_axis(value: Any) -> int | None:
    long = [axis for axis, length in enumerate(value.aval.shape) if length > 1]
    return long[0] if len(long) == 1 else None


def _by_position(values: jax.Array, axis: int) -> jax.Array:
    return jnp.moveaxis(widen(values), axis, -1).reshape(-1, values.shape[axis])
