"""Keeping a convolutional network's activations with their channels last, from one layer to the next.

ONNX puts channels before space, and XLA's fast convolutions take them after it. Transposing around each one
would take half of a ResNet's time. So their results stay as they are for every operator that can take them.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax

from _dp_nn.graphs.operators.registry import Array, Call, Layout, Operator


@dataclasses.dataclass(frozen=True)
class ChannelsLast:
    """A value that the graph sees as (batch, channels, *space), held as (batch, *space, channels)."""

    held: jax.Array

    @property
    def plain(self) -> jax.Array:
        return self.held.transpose(0, self.held.ndim - 1, *range(1, self.held.ndim - 1))


def plain(x: Any) -> Any:
    """Any value, as the graph sees it."""
    return x.plain if isinstance(x, ChannelsLast) else x


def apply(
    operator: Operator, call: Call, inputs: list[Any], attributes: Mapping[str, Any]
) -> tuple[Any, ...]:
    """An operator's results, of which some may be `ChannelsLast`, as may its inputs."""

    def results(*operands: Any, **changed: Any) -> tuple[Any, ...]:
        found = operator.function(call, *operands, **{**attributes, **changed})
        return found if isinstance(found, tuple) else (found,)

    ranks = {x.held.ndim for x in inputs if isinstance(x, ChannelsLast)}
    if operator.layout is Layout.CHANNELS_LAST:
        first, *others = results(_held(inputs[0], plain(inputs[0]).ndim), *map(plain, inputs[1:]))
        return ChannelsLast(first), *others
    if len(ranks) != 1 or operator.layout is Layout.AS_IN_ONNX:
        return results(*map(plain, inputs))
    (rank,) = ranks
    places = [0, rank - 1, *range(1, rank - 1)]  # where each of the graph's axes is held
    if operator.layout is Layout.ALONG_AN_AXIS:
        found = results(*(_held(x, rank) for x in inputs), axis=places[attributes["axis"]])
    elif operator.layout is Layout.PADDING:
        x, pads, value, axes = [*inputs, None, None][:4]
        axes = places if axes is None else [places[axis] for axis in axes]
        found = results(_held(x, rank), pads, plain(value), axes)
    elif any(getattr(x, "ndim", 0) > rank for x in inputs):
        return results(*map(plain, inputs))
    else:
        found = results(*(_held(x, rank) for x in inputs))
    return tuple(map(ChannelsLast, found))


def _held(x: Any, rank: int) -> Array:
    """`x`, broadcast to this many axes, with its channels last. A scalar stays as it is."""
    if isinstance(x, ChannelsLast):
        return x.held
    if not getattr(x, "ndim", 0):
        return x
    return x.reshape((1,) * (rank - x.ndim) + x.shape).transpose(0, *range(2, rank), 1)
