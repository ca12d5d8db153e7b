"""Pairs of streams that differ in one record, each made to expose a common fault.

The loss is linear, so a row is its own gradient.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

PyTree = Any

_SHAPES = {"a": (2, 2), "b": (2,), "c": (1, 1), **dict.fromkeys("defg", (1,)), "h": ()}
_LONG = 1000.0  # clip norms


class Stream(NamedTuple):
    batches: PyTree  # [steps, rows, ...]
    masks: Any  # bool[steps, rows]


Neighbours = tuple[Stream, Stream]


def params() -> PyTree:
    return {name: jnp.zeros(shape, jnp.float32) for name, shape in _SHAPES.items()}


def loss(params: PyTree, row: PyTree) -> jax.Array:
    params = {**params, "a": _through_grouped_convolution(params["a"], row["a"])}
    return jnp.stack([jnp.sum(params[name] * row[name]) for name in _SHAPES]).sum()


def _through_grouped_convolution(kernel: jax.Array, row: jax.Array) -> jax.Array:
    """`kernel` unchanged, by way of a layer whose compiled gradient can pass one row's NaN to the others."""
    ones = 1 + 0 * row[None, :1]  # they depend on the row, as a real layer's input does
    convolved = jax.lax.conv_general_dilated(
        ones,
        kernel.reshape(1, 1, -1),
        window_strides=(1,),
        padding="VALID",
        dimension_numbers=("NWC", "WIO", "NWC"),
        feature_group_count=ones.shape[-1],
        precision="highest",
    )
    return convolved.reshape(kernel.shape)


def gradients(*, clip_norm: float, rows: int, uses: int, replace: bool) -> dict[str, Neighbours]:
    """The canaries by name. The record is row 0 in `uses` of `uses + 2` steps, spread over all tensors."""
    steps = uses + 2
    early, late = slice(uses), slice(2, None)

    def stream(
        when: slice, size: float, *, present: bool = True, padded: bool = False, others: float = 0.1
    ) -> Stream:
        sizes, masks = np.full((steps, rows), others), np.ones((steps, rows), bool)
        if padded:  # padding often repeats a real row, and must count for nothing
            sizes[when], sizes[when, 1], masks[when, 2:] = size, -_LONG, False
        sizes[when, 0], masks[when, 0] = size, present
        batches = {
            name: np.multiply.outer(clip_norm * sizes, _direction(index, shape)).astype(np.float32)
            for index, (name, shape) in enumerate(_SHAPES.items())
        }
        return Stream(batches, masks)

    return {
        "a long gradient in the first step": (stream(early, _LONG), stream(early, -_LONG, present=replace)),
        "a long gradient in the last step": (stream(late, _LONG), stream(late, -_LONG, present=replace)),
        "a record among masked rows": (
            stream(early, _LONG, padded=True),
            stream(early, -_LONG, present=False, padded=True),
        ),
        "a gradient that is NaN": (stream(early, math.nan), stream(early, 0.1, present=replace)),
        "a NaN among long gradients": (
            stream(early, math.nan, others=_LONG),
            stream(early, _LONG, present=replace, others=_LONG),
        ),
    }


def _direction(index: int, shape: tuple[int, ...]) -> np.ndarray:
    """One tensor of a unit vector. The signs alternate, so that noise shared by tensors does not hide it."""
    return np.full(shape, (-1) ** index / math.sqrt(math.prod(shape) * len(_SHAPES)))


def planted(batches: PyTree, canary: PyTree) -> dict[str, Neighbours]:
    """`batches` as they are, and with `canary` in place of their first record."""
    batches = jax.tree.map(np.asarray, batches)
    sizes = {leaf.shape[:2] for leaf in jax.tree.leaves(batches)}
    shapes = jax.tree.map(lambda leaf: leaf.shape[2:], batches)
    if len(sizes) != 1 or len(size := sizes.pop()) != 2 or shapes != jax.tree.map(np.shape, canary):
        raise ValueError("batches must be [steps, rows, ...], and canary one row of the same form")

    def plant(leaf: np.ndarray, value: Any) -> np.ndarray:
        leaf = leaf.copy()
        leaf[0, 0] = value
        return leaf

    masks = np.ones(size, bool)
    return {"the given record": (Stream(jax.tree.map(plant, batches, canary), masks), Stream(batches, masks))}
