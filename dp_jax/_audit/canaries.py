"""Pairs of streams that differ in one record, each made to expose a common fault.

The loss is linear, so a row is its own gradient.
"""

import collections
import itertools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from dp_jax._gradients import groups
from dp_jax._gradients.groups import ClipGroups, Group

PyTree = Any

_SHAPES = {"a": (2, 2), "b": (2,), "c": (1, 1), **dict.fromkeys("defg", (1,)), "h": ()}
_LONG = 1000.0  # clip norms


class Stream(NamedTuple):
    batches: PyTree  # [steps, rows, ...]
    masks: Any  # bool[steps, rows]


Neighbours = tuple[Stream, Stream]


class _Tensor(NamedTuple):
    path: groups.Path
    shape: tuple[int, ...]
    group: Group


class Model:
    """The audit's parameters and loss. Their tensors are dealt out to the labels of the claimed clip norm."""

    def __init__(self, clip_norm: float | ClipGroups) -> None:
        self.groups = groups.of(clip_norm)
        labels = [(path, group) for group in self.groups for path in group.paths]
        named = [*_SHAPES.items(), *[("h", ())] * (len(labels) - len(_SHAPES))]
        self._tensors = [
            _Tensor((*path, name), shape, group)
            for (name, shape), (path, group) in zip(named, itertools.cycle(labels))
        ]

    def params(self) -> PyTree:
        return unflatten_dict({tensor.path: jnp.zeros(tensor.shape, jnp.float32) for tensor in self._tensors})

    def loss(self, params: PyTree, row: PyTree) -> jax.Array:
        params, row, first = flatten_dict(params), flatten_dict(row), self._tensors[0].path
        params[first] = _through_grouped_convolution(params[first], row[first])
        return jnp.stack([jnp.sum(params[path] * row[path]) for path in params]).sum()

    def rows(self, sizes: np.ndarray, only: Group | None) -> PyTree:
        """Rows that are `sizes` clip norms long in every group, or in `only` alone.

        The tensors' signs alternate, so that noise which they share does not hide a row.
        """
        counts, found = collections.Counter(tensor.group.name for tensor in self._tensors), {}
        for index, (path, shape, group) in enumerate(self._tensors):
            length = group.clip_norm if only in (None, group) else 0
            entry = (-1) ** index * length / math.sqrt(math.prod(shape) * counts[group.name])
            found[path] = np.multiply.outer(sizes, np.full(shape, entry)).astype(np.float32)
        return unflatten_dict(found)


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


def gradients(model: Model, *, rows: int, uses: int, replace: bool) -> dict[str, Neighbours]:
    """The canaries by name. The record is row 0 in `uses` of `uses + 2` steps, spread over all tensors."""
    steps = uses + 2
    early, late = slice(uses), slice(2, None)

    def stream(
        when: slice,
        size: float,
        *,
        present: bool = True,
        padded: bool = False,
        others: float = 0.1,
        only: Group | None = None,
    ) -> Stream:
        sizes, masks = np.full((steps, rows), others), np.ones((steps, rows), bool)
        if padded:  # padding often repeats a real row, and must count for nothing
            sizes[when], sizes[when, 1], masks[when, 2:] = size, -_LONG, False
        sizes[when, 0], masks[when, 0] = size, present
        return Stream(model.rows(sizes, only), masks)

    pairs = {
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
    if len(model.groups) > 1:
        # Under one norm over all groups, a record could spend all of that norm where the noise is least.
        quietest = min(model.groups, key=lambda group: group.noise_unit)
        pairs["a long gradient in one group"] = (
            stream(early, _LONG, only=quietest),
            stream(early, -_LONG, present=replace, only=quietest),
        )
    return pairs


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
