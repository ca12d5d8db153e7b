"""How an operator is declared.

An operator is a function of a `Call`, then the node's inputs by position, then its attributes by keyword. So
one parameter serves for a value such as `axes`, which is an attribute in old opsets and an input in new ones.
Several outputs are a tuple, and an ONNX sequence is a list.
"""

import enum
import math
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

Array = Any  # of NumPy or of JAX
Function = TypeVar("Function", bound=Callable[..., Any])

OLDEST_OPSET = 11
NEWEST_OPSET = 29
MAX_ELEMENTS = 2**28


class Call(NamedTuple):
    xp: Any  # `numpy` if all inputs are NumPy's, or else `jax.numpy`
    opset: int
    outputs: int


class Layout(enum.Enum):
    """How an operator deals with arrays that are held with their channels last; see `channels_last.py`."""

    AS_IN_ONNX = enum.auto()  # it never gets one
    CHANNELS_LAST = enum.auto()  # its first input and its first output are always held so
    ELEMENTWISE = enum.auto()  # any order of axes will do, if all its inputs have the same
    ALONG_AN_AXIS = enum.auto()  # the same, once its attribute `axis` is changed to match
    PADDING = enum.auto()  # its first input may be held so, once its fourth, the axes, is changed to match


class Operator(NamedTuple):
    function: Callable[..., Any]
    static: Collection[int]
    modes: Mapping[str, Collection[Any]]
    outputs: int | None
    layout: Layout


OPERATORS: dict[str, Operator] = {}


def operator(
    name: str,
    *,
    static: Collection[int] = (),
    modes: Mapping[str, Collection[Any]] | None = None,
    outputs: int | None = 1,
    layout: Layout = Layout.AS_IN_ONNX,
) -> Callable[[Function], Function]:
    """Registers a function as an operator.

    Args:
        static: The positions of the inputs whose values must be known while tracing. A vector arrives as a
            list, and a scalar as a NumPy array.
        modes: The values that we support, for each attribute that has others.
        outputs: How many of the outputs we compute; None for all that a node asks for.
        layout: The order of axes in which it takes images.
    """

    def register(function: Function) -> Function:
        OPERATORS[name] = Operator(function, static, modes or {}, outputs, layout)
        return function

    return register


def require_modest(call: Call, shape: Iterable[int]) -> None:
    """Stops a few bytes of a file from becoming a constant that fills the memory."""
    size = math.prod(map(int, shape))
    if call.xp.__name__ == "numpy" and size > MAX_ELEMENTS:
        raise ValueError(f"it would make a constant of {size:,} elements, and the limit is {MAX_ELEMENTS:,}")
