"""The ONNX operators that we run. Importing each module fills `OPERATORS`."""

from _dp_nn.graphs.operators import (  # noqa: F401
    convolutions,
    elementwise,
    indexing,
    normalisation,
    products,
    reductions,
    resize,
    shapes,
)
from _dp_nn.graphs.operators.registry import NEWEST_OPSET, OLDEST_OPSET, OPERATORS, Call

__all__ = ["NEWEST_OPSET", "OLDEST_OPSET", "OPERATORS", "Call"]
