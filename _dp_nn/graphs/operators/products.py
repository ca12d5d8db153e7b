"""Matrix products and attention."""

import numpy as np

from _dp_nn.graphs.element_types import wide
from _dp_nn.graphs.operators import normalisation
from _dp_nn.graphs.operators.registry import Array, Call, operator


@operator("MatMul")
def matrix_product(call: Call, a: Array, b: Array) -> Array:
    return call.xp.matmul(a, b).astype(a.dtype)


@operator("Gemm")
def general_product(
    _: Call,
    a: Array,
    b: Array,
    c: Array = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Array:
    y = (a.mT if transA and a.ndim > 1 else a) @ (b.T if transB else b)
    y = y if alpha == 1 else alpha * y
    if c is not None and beta != 0:
        y = y + (c if beta == 1 else beta * c)
    return y.astype(a.dtype)


@operator("Einsum")
def einstein_sum(call: Call, *operands: Array, equation: str) -> Array:
    return call.xp.einsum(equation.replace(" ", ""), *map(wide, operands)).astype(operands[0].dtype)


@operator("Attention")
def attention(
    call: Call,
    query: Array,
    key: Array,
    value: Array,
    mask: Array = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int | None = None,
    q_num_heads: int | None = None,
    qk_matmul_output_mode: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int | None = None,
) -> Array:
    """Without a cache. A query whose keys are all masked gives zeros."""
    xp, heads_are_joined = call.xp, query.ndim == 3
    if heads_are_joined:
        query = query.reshape(*query.shape[:2], q_num_heads, -1).swapaxes(1, 2)
        key, value = (x.reshape(*x.shape[:2], kv_num_heads, -1).swapaxes(1, 2) for x in (key, value))
    key, value = (xp.repeat(x, query.shape[1] // x.shape[1], axis=1) for x in (key, value))
    scores = wide(query) * (query.shape[-1] ** -0.5 if scale is None else scale) @ wide(key).mT
    if softcap:
        scores = softcap * xp.tanh(scores / softcap)
    if mask is not None:
        mask = (xp.where(mask, 0, -np.inf) if mask.dtype == bool else mask).astype(scores.dtype)
        missing = [(0, 0)] * (mask.ndim - 1) + [(0, scores.shape[-1] - mask.shape[-1])]
        scores = scores + xp.pad(mask, missing, constant_values=-np.inf)
    if is_causal:
        scores = xp.where(np.tril(np.ones(scores.shape[2:], bool)), scores, -np.inf)
    blind = (scores == -np.inf).all(axis=-1, keepdims=True)
    y = xp.where(blind, 0, normalisation.softmax(call, xp.where(blind, 0, scores), axis=-1)) @ wide(value)
    y = y.astype(query.dtype)
    return y.swapaxes(1, 2).reshape(len(y), y.shape[2], -1) if heads_are_joined else y
