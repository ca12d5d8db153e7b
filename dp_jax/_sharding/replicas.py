"""Putting batches and states on devices, so that all replicas share one sample and one noise key."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from dp_jax._mechanism import secret_state
from dp_jax._random import chacha
from dp_jax._random.host import HostRandom

PyTree = Any


def replicate(tree: PyTree, mesh: Mesh) -> PyTree:
    """A copy of parameters or a state on every device of `mesh`, with process 0's secrets.

    Replicas with keys of their own would release the same sum under different noise. So with several
    processes an update refuses a state that has not passed through here since `init` or `reseed`. Every
    process of the mesh must make this call. For a model of one process's own, pass a mesh of its devices.
    """
    everywhere = NamedSharding(mesh, PartitionSpec())
    share = _from_first_process if _spans_processes(everywhere) else np.asarray
    return jax.device_put(secret_state.map_secrets(lambda secret: secret.shared(share), tree), everywhere)


def require_agreement(sharding: Sharding | None, sizes: Sequence[int]) -> None:
    """Raises unless the processes that share a batch have these numbers in common."""
    if sharding is None and jax.process_count() > 1:
        raise ValueError(
            "with several processes, pass sharding= to batches(), so that they all take the same sample"
        )
    if _spans_processes(sharding):
        everyone = multihost_utils.process_allgather(np.array(sizes, np.uint64).view(np.uint32))
        if (everyone != everyone[0]).any():
            raise ValueError("every process needs the same plan, at the same step, and the whole of the data")


def common_random(random: HostRandom, sharding: Sharding | None) -> HostRandom:
    """Secret randomness that is the same in all the processes of `sharding`."""
    if not _spans_processes(sharding):
        return random
    return HostRandom.from_key(_from_first_process(random.words((chacha.KEY_WORDS,))).tobytes())


def put(tree: PyTree, sharding: Sharding) -> PyTree:
    """Host arrays, which every process holds whole, as global arrays."""
    return jax.tree.map(lambda x: jax.make_array_from_callback(x.shape, sharding, x.__getitem__), tree)


def _spans_processes(sharding: Sharding | None) -> bool:
    if sharding is None or sharding.is_fully_addressable:
        return False
    devices: Any = sharding.device_set
    if len({device.process_index for device in devices}) < jax.process_count():
        raise ValueError("a mesh must lie within this process, or have devices of every process")
    return True


def _from_first_process(x: Any) -> np.ndarray:
    return np.asarray(multihost_utils.broadcast_one_to_all(np.asarray(x)))
