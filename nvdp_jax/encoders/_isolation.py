"""Running an encoder on a batch, so that one row's NaN or infinity cannot reach another row.

Compiled code need not keep rows apart where values are not finite: XLA's grouped convolutions do not. So the
result of a forward pass is used only if all of it is finite. Otherwise the rows are split in half and tried
again, until a row that fails is alone in its batch. Every pass runs the same compiled program and a row keeps
its slot in the batch, so its states are the same, bit for bit, whichever pass they come from.
"""

from collections.abc import Callable

import jax
import numpy as np

from nvdp_jax.encoders._inputs import Inputs

Forward = Callable[[Inputs], np.ndarray]  # gives states [B, T, H]


def isolated_states(forward: Forward, inputs: Inputs, rows: int) -> tuple[np.ndarray, np.ndarray]:
    """The states of the first `rows` slots and of the padding, and bool[B] for the slots that failed.

    A row fails if its states are not finite even when it is alone. It gets zeros, as padding does. A finite
    batch takes one pass, one bad row among B about 2 log2(B) more, and a batch of bad rows 2 B.
    """
    states, failed = forward(inputs), np.zeros(len(inputs.mask), bool)
    if np.isfinite(states).all():
        return states, failed
    # Rows that look finite are computed again too, since a `where` can turn a neighbour's NaN into a number.
    states, groups = np.zeros_like(states), [np.arange(rows)]
    while groups:
        group = groups.pop()
        found = forward(_only(group, inputs))
        if np.isfinite(found).all():
            states[group] = found[group]
        elif len(group) == 1:
            failed[group] = True
        else:
            groups += np.array_split(group, 2)
    return states, failed


def _only(group: np.ndarray, inputs: Inputs) -> Inputs:
    """The rows of `group` in their own slots, and the first of them in all the other slots."""
    sources = np.full(len(inputs.mask), group[0])
    sources[group] = group
    chosen: Inputs = jax.tree.map(lambda field: field[sources], inputs)
    return chosen
