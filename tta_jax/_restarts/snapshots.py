"""The part of an adapter's state that may be saved, as named arrays."""

import hashlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tta_jax._core.adapter import AdapterState
from tta_jax._core.parameters import PyTree
from tta_jax._restarts.journal import Arrays

# In a private run these are computed from noisy sums alone. The mechanism's state and the window are secrets.
_SAVED = ("adapted", "optimizer", "memory", "batches")


def between_windows(state: AdapterState) -> bool:
    """Whether every record so far is in a finished update. The number of slots alone decides that."""
    return state.window is None or not int(state.window.filled)


def of(state: AdapterState) -> Arrays:
    return {_name(keys): leaf for keys, leaf in jax.tree.leaves_with_path(_saved(state))}


def restored(fresh: AdapterState, arrays: Arrays) -> AdapterState:
    """`fresh`, from `Adapter.init`, keeps its new key and empty window, and takes the rest from `arrays`."""

    def stored(keys: Any, like: jax.Array) -> jax.Array:
        if (value := arrays.get(_name(keys))) is None or value.shape != like.shape:
            raise ValueError(f"the saved state does not fit this model and method: it lacks {_name(keys)}")
        return jnp.asarray(value, like.dtype)

    return fresh.replace(**jax.tree.map_with_path(stored, _saved(fresh))) if arrays else fresh


def digest(params: PyTree) -> str:
    """Identifies a source model by its weights, wherever it is stored."""
    parts = sorted(hashlib.sha256(np.asarray(leaf).tobytes()).digest() for leaf in jax.tree.leaves(params))
    return hashlib.sha256(b"".join(parts)).hexdigest()


def _saved(state: AdapterState) -> dict[str, PyTree]:
    return {name: getattr(state, name) for name in _SAVED}


def _name(keys: Any) -> str:
    return jax.tree_util.keystr(keys, simple=True, separator="/")
