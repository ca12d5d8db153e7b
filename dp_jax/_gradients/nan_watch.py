"""Noticing a NaN that may have passed from one example to another, even if the model later hides it.

A compiler may batch an operation by multiplying other examples' values by zero, as XLA does for a
convolution whose kernel differs between examples. One example's NaN or infinity then becomes everyone's NaN.
It usually reaches the gradients, but `where`, a comparison or `nan_to_num` can turn it into a finite, wrong
number first. So the result of every operation is checked for NaN, except for those in `_UNCHECKED`.
"""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from dp_jax._gradients import tracing
from dp_jax._gradients.convolutions import cpu_forms
from dp_jax._gradients.convolutions.shared_kernels import Kernels
from dp_jax._gradients.tracing import TracedFunction

PyTree = Any

# The hardware batches these as they are, and checking them all would double the cost of a step. A NaN in
# their results is still noticed if it reaches a gradient. An operation that is missing here is only slower.
_UNCHECKED = frozenset(
    """
    abs add add_any atan2 cbrt ceil clamp cos div erf erf_inv erfc exp exp2 expm1 floor integer_pow lgamma
    digamma log log1p logistic max min mul neg nextafter pow rem round rsqrt select_n sign sin sqrt square sub
    tan tanh
    and eq ge gt is_finite le le_to lt lt_to ne not or xor
    shift_left shift_right_arithmetic shift_right_logical
    bitcast_convert_type broadcast_in_dim concatenate convert_element_type copy dynamic_slice
    dynamic_update_slice gather iota name optimization_barrier pad pvary reduce_precision reshape rev scatter
    scatter-add sharding_constraint slice split squeeze stack stop_gradient tile transpose unstack
    argmax argmin cumsum dot_general reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum
    reduce_window_max reduce_window_sum select_and_scatter_add sort top_k
    random_bits random_fold_in random_seed random_split random_unwrap random_wrap
    """.split()  # noqa: SIM905
)
_CALLS = ("jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat2")
_CONTROL_FLOW = ("scan", "while", "cond")


def watched(traced: TracedFunction, kernels: Kernels) -> Callable[[PyTree], tuple[PyTree, jax.Array]]:
    """A traced function of one example, to be run under `jax.vmap`. It also returns whether it saw a NaN."""

    def wrapped(example: PyTree) -> tuple[PyTree, jax.Array]:
        inputs = jax.tree.leaves(example)
        outputs, saw_nan = _run(traced.program, inputs, [True] * len(inputs), kernels)
        return jax.tree.unflatten(jax.tree.structure(traced.shapes), outputs), saw_nan

    return wrapped


def _run(
    program: Any, inputs: Sequence[Any], varies: Sequence[bool], kernels: Kernels
) -> tuple[list[Any], jax.Array]:
    """Evaluates a jaxpr. `varies` marks the inputs that depend on the example."""
    jaxpr = getattr(program, "jaxpr", program)
    values = dict(zip(jaxpr.constvars, getattr(program, "consts", ()), strict=True))
    values.update(zip(jaxpr.invars, inputs, strict=True))
    varying = {variable for variable, flag in zip(jaxpr.invars, varies, strict=True) if flag}

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, core.Literal) else values[atom]

    flags = []
    for position, equation in enumerate(jaxpr.eqns):
        operands = [read(atom) for atom in equation.invars]
        operand_varies = [not isinstance(atom, core.Literal) and atom in varying for atom in equation.invars]
        if any(operand_varies):
            varying.update(equation.outvars)
        if position in kernels:  # a shared kernel is batched like a product
            with equation.ctx.manager:
                results = [cpu_forms.convolve_prepared(operands[0], kernels[position], **equation.params)]
        elif any(operand_varies) and _needs_care(equation):
            results, seen = _run_with_care(equation, operands, operand_varies)
            flags += seen
        else:
            results = _bind(equation, *operands)
        values.update(zip(equation.outvars, results, strict=True))
    return [read(atom) for atom in jaxpr.outvars], functools.reduce(jnp.logical_or, flags, jnp.asarray(False))


def _run_with_care(equation: Any, operands: list[Any], varies: list[bool]) -> tuple[list[Any], list[Any]]:
    """An equation's results, and flags for the NaNs seen on the way."""
    name = equation.primitive.name
    if name in _CALLS:
        if equation.params.get("differentiated"):  # keeps `jax.checkpoint` from being optimised away
            operands = jax.lax.optimization_barrier(operands)
        results, saw_nan = _run(next(core.jaxprs_in_params(equation.params)), operands, varies, {})
        return results, [saw_nan]
    if name == "scan":
        return _run_scan(equation, operands, varies)
    if _shares_random_key(equation) or _holds_equation_needing_care(equation):
        # Nothing can be checked in here, so the examples go through one at a time.
        if jax.default_backend() == "cpu" and _holds_cropping_convolution(equation):
            warnings.warn(
                "a convolution with negative padding inside a while_loop or cond can read another example's "
                "memory on a CPU, which voids the guarantee; slice its input instead",
                stacklevel=2,
            )
        return jax.custom_batching.sequential_vmap(functools.partial(_bind, equation))(*operands), []
    results = _bind(equation, *operands)
    if name == "conv_general_dilated" and not all(varies):  # a shared kernel is batched like a product
        return results, []
    # A sum is NaN if any term is, and XLA adds several times as fast as it tests each term.
    return results, [jnp.isnan(x.sum()) for x in results if jnp.issubdtype(x.dtype, jnp.inexact)]


def _run_scan(equation: Any, operands: list[Any], varies: list[bool]) -> tuple[list[Any], list[Any]]:
    body, options = equation.params["jaxpr"], equation.params

    def count_stacked(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        return sum(atom.aval.ndim > aval.ndim for atom, aval in zip(outer, inner, strict=True))

    # The operands are constants, then the carry, then the arrays scanned over, which have one more axis.
    carried = len(equation.outvars) - count_stacked(equation.outvars, body.out_avals)
    end = len(operands) - count_stacked(equation.invars, body.in_avals)
    start = end - carried

    def step(carry: list[Any], row: list[Any]) -> tuple[list[Any], Any]:
        inputs = [*operands[:start], *carry, *row]
        outputs, saw_nan = _run(body, inputs, [*varies[:start], *[True] * carried, *varies[end:]], {})
        return outputs[:carried], (outputs[carried:], saw_nan)

    settings = {name: options[name] for name in ("length", "reverse", "unroll")}
    carry, (stacked, saw_nan) = jax.lax.scan(step, operands[start:end], operands[end:], **settings)
    return [*carry, *stacked], [saw_nan.any()]


def _needs_care(equation: Any) -> bool:
    if equation.primitive.name in (*_CALLS, *_CONTROL_FLOW):
        return _holds_equation_needing_care(equation)
    return equation.primitive.name not in _UNCHECKED or _shares_random_key(equation)


def _holds_equation_needing_care(equation: Any) -> bool:
    return any(_needs_care(inner) for jaxpr in core.jaxprs_in_params(equation.params) for inner in jaxpr.eqns)


def _holds_cropping_convolution(equation: Any) -> bool:
    if equation.primitive.name == "conv_general_dilated":
        return any(before < 0 for before, _ in equation.params["padding"])
    inner = (each for jaxpr in core.jaxprs_in_params(equation.params) for each in jaxpr.eqns)
    return any(map(_holds_cropping_convolution, inner))


def _shares_random_key(equation: Any) -> bool:
    """Under `vmap`, the "rbg" generators draw for every lane from the first lane's key."""
    name = equation.primitive.name
    return name == "rng_bit_generator" or (
        name.startswith("random_") and any("rbg" in str(atom.aval.dtype) for atom in equation.invars)
    )


def _bind(equation: Any, *operands: Any) -> list[Any]:
    if equation.primitive.name == "conv_general_dilated" and jax.default_backend() == "cpu":
        with equation.ctx.manager:
            return [cpu_forms.convolve(*operands, **equation.params)]
    return tracing.bind(equation, *operands)
