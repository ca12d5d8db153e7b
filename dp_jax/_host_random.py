"""Secret float64 randomness outside `jit`, read from the operating system."""

import math
import os

import numpy as np
from scipy import special

Shape = tuple[int, ...]


class HostRandom:
    """Draws from `os.urandom`, or, given `insecure_seed`, from a repeatable stream with no guarantee."""

    def __init__(self, insecure_seed: int | None = None) -> None:
        self._bytes = os.urandom if insecure_seed is None else np.random.default_rng(insecure_seed).bytes

    def words(self, shape: Shape) -> np.ndarray:
        """Uniform uint32 values."""
        return np.frombuffer(self._bytes(4 * math.prod(shape)), "<u4").reshape(shape)

    def uniform(self, shape: Shape) -> np.ndarray:
        """Uniform on (0, 1) from 160 bits, so that values down to 2^-107 keep float64's full precision."""
        fraction = np.full(shape, 0.5)
        for word in self.words((5, *shape)):
            fraction = (fraction + word) * 2.0**-32
        return np.minimum(fraction, np.nextafter(1.0, 0.0))

    def normal(self, shape: Shape) -> np.ndarray:
        """Standard normal. Charge `accounting._tail.missing_tail` to delta, as for any finite sampler."""
        sign = np.where(self.words(shape) & 1, 1.0, -1.0)
        return sign * special.ndtri(self.uniform(shape) / 2)

    def permutation(self, size: int) -> np.ndarray:
        """A uniformly random order of `range(size)`, by sorting 128-bit keys."""
        return np.lexsort(self.words((4, size)))
