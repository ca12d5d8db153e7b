"""Finding out which of a checkpoint's tensors a library puts where.

transformers and timm rename tensors as they load them, and split or join some. So the library is given
stand-ins in which each row holds a number of its own, and the loaded module shows where each row went.
"""

import bisect
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from _dp_nn.graphs import export

_FIRST = 1000  # above any value that a library gives to a tensor that it did not load
_LAST = 2**24  # float32 holds every whole number up to here


def describe(tensors: Mapping[str, np.ndarray]) -> dict[str, Any]:
    """The arguments of `Markers` for a checkpoint's tensors. They fit in JSON."""
    integers = sorted(name for name, t in tensors.items() if not jnp.issubdtype(t.dtype, np.floating))
    for name in integers:
        if (dtype := tensors[name].dtype) in (np.int8, np.uint8):
            raise ValueError(f"the tensor {name} is {dtype}; quantised weights are not supported")
    return {"shapes": {name: tensors[name].shape for name in sorted(tensors)}, "integers": integers}


class Markers:
    """Stand-ins for the tensors of these shapes. All are float32, but for those named in `integers`."""

    def __init__(self, shapes: Mapping[str, Sequence[int]], integers: Sequence[str]) -> None:
        self._shapes, self._integers, self._names = shapes, set(integers), list(shapes)
        rows = [shape[0] if shape else 1 for shape in shapes.values()]
        self._starts: list[int] = np.cumsum([_FIRST, *rows]).tolist()
        if self._starts[-1] > _LAST:
            raise ValueError(f"its tensors have more than {_LAST - _FIRST:,} rows in all")

    def tensors(self) -> dict[str, Any]:
        torch = export.require("torch")
        tensors = {}
        for (name, shape), start, stop in zip(
            self._shapes.items(), self._starts, self._starts[1:], strict=False
        ):
            numbers = torch.arange(
                start, stop, dtype=torch.int64 if name in self._integers else torch.float32
            )
            tensors[name] = numbers.reshape([*shape[:1], *[1] * len(shape[1:])]).expand(shape).contiguous()
        return tensors

    def connect(self, model: Any, module: Any) -> None:
        """Makes `model`, the export of a module that was loaded with `tensors`, take the stored tensors."""
        state = module.state_dict()
        needed = [port.name for port in model.graph.input if port.name in state]
        export.read_from(model, {name: self.source(name, state[name]) for name in needed})

    def source(self, name: str, loaded: Any) -> list[export.Rows]:
        """The stored rows that make up the module's tensor `name`, which now holds `loaded`."""
        rows = np.atleast_1d(loaded.detach().numpy())
        if not ((rows >= _FIRST) & (rows < self._starts[-1])).all():
            raise ValueError(f"the tensor {name} is missing, or has another shape than the settings imply")
        parts = []
        while len(rows):
            first = int(rows.flat[0])
            index = bisect.bisect(self._starts, first) - 1
            start, stop = self._starts[index : index + 2]
            count, stored = min(len(rows), stop - first), self._names[index]
            same_rows = list(rows.shape[1:]) == list(self._shapes[stored][1:])
            if not same_rows or (np.arange(first, first + count) != rows[:count].T).any():
                raise ValueError(f"its library converts the tensor {stored}; save the model again with it")
            whole = count == stop - start
            parts.append(export.Rows(stored, first - start, None if whole else first - start + count))
            rows = rows[count:]
        return parts
