"""Operators that measure, make, rearrange, join or split arrays."""

import math
from collections.abc import Sequence

import numpy as np

from _dp_nn.graphs.operators.registry import Array, Call, Layout, operator, require_modest

Integers = Sequence[int]


@operator("Shape")
def shape_of(_: Call, x: Array, *, start: int = 0, end: int | None = None) -> Array:
    return np.array(x.shape[start:end], np.int64)


@operator("Size")
def size_of(_: Call, x: Array) -> Array:
    return np.array(x.size, np.int64)


@operator("ConstantOfShape", static=[0])
def constant_of_shape(call: Call, shape: Integers, *, value: Array = None) -> Array:
    require_modest(call, shape)
    return np.full(shape, np.float32(0) if value is None else value.reshape(()))


@operator("Range", static=[0, 1, 2])
def arithmetic_range(call: Call, start: Array, limit: Array, delta: Array, *, stash_type: int = 1) -> Array:
    start, limit, delta = map(np.asarray, (start, limit, delta))
    length = max(0, math.ceil((limit.item() - start.item()) / delta.item()))
    require_modest(call, [length])
    return (start.item() + delta.item() * np.arange(length)).astype(start.dtype)


@operator("Expand", static=[1])
def expand(call: Call, x: Array, shape: Integers) -> Array:
    shape = np.broadcast_shapes(x.shape, shape)
    require_modest(call, shape)
    return call.xp.broadcast_to(x, shape)


@operator("Tile", static=[1])
def tile(call: Call, x: Array, repeats: Integers) -> Array:
    require_modest(call, [x.size, *repeats])
    return call.xp.tile(x, repeats)


@operator("Reshape", static=[1])
def reshape(_: Call, x: Array, shape: Integers, *, allowzero: int = 0) -> Array:
    return x.reshape([length if length or allowzero else x.shape[axis] for axis, length in enumerate(shape)])


@operator("Flatten")
def flatten(_: Call, x: Array, *, axis: int = 1) -> Array:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@operator("Squeeze", static=[1])
def squeeze(_: Call, x: Array, axes: Integers | None = None) -> Array:
    return x.squeeze(None if axes is None else tuple(np.ravel(axes)))


@operator("Unsqueeze", static=[1])
def unsqueeze(call: Call, x: Array, axes: Integers) -> Array:
    return call.xp.expand_dims(x, tuple(np.ravel(axes)))


@operator("Transpose")
def transpose(call: Call, x: Array, *, perm: Integers | None = None) -> Array:
    return call.xp.transpose(x, perm)


@operator("DepthToSpace", modes={"mode": ["DCR", "CRD"]})
def depth_to_space(_: Call, x: Array, *, blocksize: int, mode: str = "DCR") -> Array:
    batch, _channels, height, width = x.shape
    if mode == "DCR":
        x = x.reshape(batch, blocksize, blocksize, -1, height, width).transpose(0, 3, 4, 1, 5, 2)
    else:
        x = x.reshape(batch, -1, blocksize, blocksize, height, width).transpose(0, 1, 4, 2, 5, 3)
    return x.reshape(batch, -1, height * blocksize, width * blocksize)


@operator("SpaceToDepth", modes={"mode": ["DCR", "CRD"]})
def space_to_depth(_: Call, x: Array, *, blocksize: int, mode: str = "DCR") -> Array:
    batch, channels, height, width = x.shape
    height, width = height // blocksize, width // blocksize
    x = x.reshape(batch, channels, height, blocksize, width, blocksize)
    x = x.transpose((0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4))
    return x.reshape(batch, -1, height, width)


@operator(
    "Pad", static=[1, 3], modes={"mode": ["constant", "reflect", "edge", "wrap"]}, layout=Layout.PADDING
)
def pad(
    call: Call,
    x: Array,
    pads: Integers,
    value: Array = None,
    axes: Integers | None = None,
    *,
    mode: str = "constant",
) -> Array:
    widths = np.zeros((x.ndim, 2), np.int64)
    widths[range(x.ndim) if axes is None else axes] = np.reshape(pads, (2, -1)).T
    added, removed = np.maximum(widths, 0), np.maximum(-widths, 0).tolist()
    require_modest(call, x.shape + added.sum(axis=1))
    crop = tuple(slice(first, -last or None) for first, last in removed)
    if mode != "constant":
        return call.xp.pad(x[crop], added, mode)
    return call.xp.pad(
        x, added, constant_values=value.reshape(()) if value is not None and value.size else 0
    )[crop]


@operator("Concat", layout=Layout.ALONG_AN_AXIS)
def concatenate(call: Call, *parts: Array, axis: int) -> Array:
    require_modest(call, [sum(part.size for part in parts)])
    return call.xp.concatenate(parts, axis)


def _split(call: Call, x: Array, lengths: Integers, axis: int) -> list[Array]:
    if sum(lengths) != x.shape[axis]:
        raise ValueError(f"parts of {list(lengths)} do not add up to an axis of {x.shape[axis]}")
    return list(call.xp.split(x, np.cumsum(lengths)[:-1].tolist(), axis))


@operator("Split", static=[1], outputs=None)
def split_into_outputs(
    call: Call, x: Array, split: Integers | None = None, *, axis: int = 0, num_outputs: int | None = None
) -> tuple[Array, ...]:
    if not split:
        ends = math.ceil(x.shape[axis] / call.outputs) * np.arange(call.outputs + 1)
        split = np.diff(np.minimum(ends, x.shape[axis])).tolist()
    return tuple(_split(call, x, split, axis))


@operator("SplitToSequence", static=[1])
def split_to_sequence(
    call: Call, x: Array, split: Array = None, *, axis: int = 0, keepdims: int = 1
) -> list[Array]:
    if split is None:
        return [
            part if keepdims else part.squeeze(axis) for part in _split(call, x, [1] * x.shape[axis], axis)
        ]
    if np.ndim(split) == 0:
        split = [min(int(split), x.shape[axis] - start) for start in range(0, x.shape[axis], split)]
    return _split(call, x, split, axis)


@operator("SequenceConstruct")
def sequence_of(_: Call, *parts: Array) -> list[Array]:
    return list(parts)


@operator("SequenceAt", static=[1])
def sequence_at(_: Call, parts: list[Array], position: Array) -> Array:
    return parts[np.asarray(position).item()]


@operator("ConcatFromSequence")
def concatenate_sequence(call: Call, parts: list[Array], *, axis: int, new_axis: int = 0) -> Array:
    return concatenate(call, *(unsqueeze(call, x, [axis]) if new_axis else x for x in parts), axis=axis)
