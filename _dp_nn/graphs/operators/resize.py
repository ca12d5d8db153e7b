"""Resize, as one weighted sum of neighbours along each axis in turn."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from _dp_nn.graphs.operators.registry import Array, Call, operator, require_modest

# Where the new positions `i` lie on the old axis, given the scale and the old and new lengths.
_COORDINATES: dict[str, Callable[[np.ndarray, float, int, int], np.ndarray]] = {
    "half_pixel": lambda i, scale, old, new: (i + 0.5) / scale - 0.5,
    "half_pixel_symmetric": lambda i, scale, old, new: (old - new / scale) / 2 + (i + 0.5) / scale - 0.5,
    "pytorch_half_pixel": lambda i, scale, old, new: (i + 0.5) / scale - 0.5 if new > 1 else 0.0 * i,
    "align_corners": lambda i, scale, old, new: i * (old - 1) / max(new - 1, 1),
    "asymmetric": lambda i, scale, old, new: i / scale,
    "tf_half_pixel_for_nn": lambda i, scale, old, new: (i + 0.5) / scale,
}
_ROUNDINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "round_prefer_floor": lambda position: np.ceil(position - 0.5),
    "round_prefer_ceil": lambda position: np.floor(position + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def _cubic(distance: np.ndarray, a: float) -> np.ndarray:
    """The kernel of Keys (1981)."""
    near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    far = a * (((distance - 5) * distance + 8) * distance - 4)
    return np.select([distance <= 1, distance < 2], [near, far])


def _interpolation(
    positions: np.ndarray, length: int, mode: str, a: float, stretch: float, exclude_outside: int
) -> np.ndarray:
    """The (length, len(positions)) matrix that interpolates. A `stretch` above 1 widens the kernel."""
    radius = math.ceil((2 if mode == "cubic" else 1) * stretch)
    taps = np.floor(positions).astype(int)[:, None] + np.arange(1 - radius, radius + 1)
    distance = abs(taps - positions[:, None]) / stretch
    weights = _cubic(distance, a) if mode == "cubic" else np.maximum(1 - distance, 0)
    if exclude_outside:
        weights *= (taps >= 0) & (taps < length)
    matrix = np.zeros((length, len(positions)))
    columns = np.arange(len(positions))[:, None]
    np.add.at(matrix, (taps.clip(0, length - 1), columns), weights / weights.sum(axis=1, keepdims=True))
    return matrix


@operator(
    "Resize",
    static=[1, 2, 3],
    modes={
        "mode": ["nearest", "linear", "cubic"],
        "coordinate_transformation_mode": _COORDINATES,
        "nearest_mode": _ROUNDINGS,
        "keep_aspect_ratio_policy": ["stretch"],
    },
)
def resize(
    call: Call,
    x: Array,
    roi: Sequence[float] | None = None,
    scales: Sequence[float] | None = None,
    sizes: Sequence[int] | None = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Array:
    if mode != "nearest" and np.issubdtype(x.dtype, np.integer):
        raise ValueError(f"integers cannot be resized in the mode {mode}")
    for axis, target in zip(axes or range(x.ndim), sizes or scales or (), strict=True):
        old = x.shape[axis]
        new, scale = (int(target), target / old) if sizes else (int(np.float32(target) * old), target)
        if scale == 1:
            continue
        require_modest(call._replace(xp=np), [new, max(old, x.size // old)])
        positions = _COORDINATES[coordinate_transformation_mode](np.arange(new), scale, old, new)
        if mode == "nearest":
            nearest = _ROUNDINGS[nearest_mode](positions.round(9))  # so that a tie is an exact one
            x = call.xp.take(x, nearest.clip(0, old - 1).astype(int), axis=axis)
        else:
            stretch = max(1, 1 / scale) if antialias else 1
            matrix = _interpolation(positions, old, mode, cubic_coeff_a, stretch, exclude_outside)
            x = call.xp.moveaxis(call.xp.moveaxis(x, axis, -1) @ matrix.astype(x.dtype), -1, axis)
    return x
