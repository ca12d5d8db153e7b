"""Spreading work over this machine's devices, as the commands do."""

from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from dp_jax import replicate

PyTree = Any


class LocalDevices:
    """This machine's devices, for data parallelism. Under `jax.default_device`, that device alone.

    If `rows` is given, as many devices are used as can share that many rows evenly.
    """

    def __init__(self, rows: int = 0) -> None:
        chosen = jax.default_device.value
        devices = [chosen] if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)
        self.count = max(count for count in range(1, len(devices) + 1) if rows % count == 0)
        self._mesh = Mesh(devices[: self.count], ("data",))
        # With one device, arrays get no sharding, so that `jit` reuses the programs of unsharded calls.
        placed = self.count > 1 or jax.process_count() > 1
        self.sharding = NamedSharding(self._mesh, PartitionSpec("data")) if placed else None

    def multiple(self, size: int) -> int:
        """`size`, rounded up so that it splits evenly."""
        return -(-size // self.count) * self.count

    def split(self, tree: PyTree) -> PyTree:
        """Shards every array's leading axis over the devices."""
        return jax.device_put(tree, self.sharding) if self.sharding else tree

    def collect(self, tree: PyTree) -> PyTree:
        """Undoes `copy`: the arrays come back to the default device, without a sharding."""
        return jax.tree.map(jax.numpy.asarray, jax.device_get(tree)) if self.sharding else tree

    def copy(self, tree: PyTree) -> PyTree:
        """Replicates every array on all the devices."""
        return replicate(tree, self._mesh) if self.sharding else tree
