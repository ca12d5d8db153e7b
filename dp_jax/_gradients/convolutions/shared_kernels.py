"""Preparing the kernels that all examples share, once for a batch.

XLA moves nothing out of a loop on a CPU, so each microbatch would rearrange every kernel again.
"""

import functools
import math
from typing import Any

import jax
from jax.extend import core

from dp_jax._gradients import tracing
from dp_jax._gradients.convolutions import cpu_forms
from dp_jax._gradients.tracing import TracedFunction

Kernels = dict[int, jax.Array]  # by the position of their convolution in the program


def prepared(traced: TracedFunction) -> Kernels:
    """The kernels that depend on the function's constants alone, for `cpu_forms.convolve_prepared`."""
    if jax.default_backend() != "cpu":
        return {}
    jaxpr = traced.program.jaxpr
    constants = dict(zip(jaxpr.constvars, traced.constants, strict=True))
    producers: dict[Any, Any] = {}

    def is_shared(atom: Any) -> bool:
        return isinstance(atom, core.Literal) or atom in constants or atom in producers

    def value(atom: Any) -> Any:
        if isinstance(atom, core.Literal):
            return atom.val
        return constants[atom] if atom in constants else computed(atom)

    @functools.cache
    def computed(variable: Any) -> Any:
        equation = producers[variable]
        return tracing.bind(equation, *map(value, equation.invars))[equation.outvars.index(variable)]

    kernels = {}
    for position, equation in enumerate(jaxpr.eqns):
        if all(map(is_shared, equation.invars)) and not equation.effects:
            producers |= dict.fromkeys(equation.outvars, equation)
        elif _gains_from_preparing(equation) and is_shared(equation.invars[1]):
            kernels[position] = cpu_forms.prepare(value(equation.invars[1]), **equation.params)
    return kernels


def _gains_from_preparing(equation: Any) -> bool:
    """A kernel of one tap does not, since a matrix product reads it in any layout."""
    if equation.primitive.name != "conv_general_dilated" or equation.params["batch_group_count"] > 1:
        return False
    shape, (_, _, *spatial) = equation.invars[1].aval.shape, equation.params["dimension_numbers"].rhs_spec
    return math.prod(shape[axis] for axis in spatial) > 1 and equation.outvars[0].aval.size > 0
