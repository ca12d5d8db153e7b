"""The types of tensor that graphs may hold."""

from typing import Any

import jax.numpy as jnp
import numpy as np

FLOAT32 = 1

# By their numbers in `onnx.TensorProto.DataType`.
FLOATS: dict[int, np.dtype] = {
    FLOAT32: np.dtype("float32"),
    10: np.dtype("float16"),
    11: np.dtype("float64"),
    16: np.dtype(jnp.bfloat16),
}
SUPPORTED: dict[int, np.dtype] = FLOATS | {
    2: np.dtype("uint8"),
    3: np.dtype("int8"),
    4: np.dtype("uint16"),
    5: np.dtype("int16"),
    6: np.dtype("int32"),
    7: np.dtype("int64"),
    9: np.dtype("bool"),
    12: np.dtype("uint32"),
    13: np.dtype("uint64"),
}


def is_float(dtype: np.dtype) -> bool:
    return dtype in FLOATS.values()


def wide(x: Any) -> Any:
    """An array of half precision in float32, for sums that would overflow or lose digits."""
    return x.astype(np.float32) if is_float(x.dtype) and x.dtype.itemsize < 4 else x
