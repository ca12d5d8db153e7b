"""Secret float64 randomness outside `jit`, read from the operating system."""

import hashlib
import itertools
import math
import os
from collections.abc import Callable
from typing import Self

import numpy as np
from scipy import special

Shape = tuple[int, ...]


class HostRandom:
    """Draws from `os.urandom`, or, given `insecure_seed`, from a repeatable stream with no guarantee."""

    def __init__(self, insecure_seed: int | None = None) -> None:
        self._bytes: Callable[[int], bytes] = (
            os.urandom if insecure_seed is None else np.random.default_rng(insecure_seed).bytes
        )

    @classmethod
    def from_key(cls, key: bytes) -> Self:
        """A SHAKE-256 stream: the same for all who hold `key`, and as secret as it is."""
        random, calls = cls(), itertools.count()
        random._bytes = lambda size: hashlib.shake_256(key + next(calls).to_bytes(8)).digest(size)
        return random

    def words(self, shape: Shape) -> np.ndarray:
        """Uniform uint32 values."""
        return np.frombuffer(self._bytes(4 * math.prod(shape)), "<u4").reshape(shape)

    def uniform(self, shape: Shape) -> np.ndarray:
        """Uniform on (0, 1) from 160 bits, so that values down to 2^-107 keep float64's full precision."""
        fraction = np.full(shape, 0.5)
        for word in self.words((5, *shape)):
            fraction = (fraction + word) * 2.0**-32
        return np.minimum(fraction, np.nextafter(1.0, 0.0))

    def log_uniform(self, shape: Shape) -> np.ndarray:
        """The logarithm of a uniform on (0, 1), with no least value.

        The uniform is an endless string of binary digits. It is read up to the first word that is not zero
        and for 64 bits more, so a draw keeps float64's full precision however far into the tail it lies.
        """
        size = math.prod(shape)
        leading, length = np.zeros(size), np.zeros(size)
        pending = np.arange(size)
        while pending.size:
            leading[pending] = self.words(pending.shape)
            length[pending] += 1
            pending = pending[leading[pending] == 0]
        high, low = self.words((2, size))
        digits = leading + (high + (low + 0.5) * 2.0**-32) * 2.0**-32
        return (np.log(digits * 2.0**-32) - (length - 1) * 32 * math.log(2)).reshape(shape)

    def normal(self, shape: Shape) -> np.ndarray:
        """Standard normal. Its tails do not end, so there is no missing tail to charge to delta."""
        sign = np.where(self.words(shape) & 1, 1.0, -1.0)
        return sign * special.ndtri_exp(self.log_uniform(shape) - math.log(2))

    def log_gamma(self, alpha: np.ndarray) -> np.ndarray:
        """The logarithm of a Gamma(alpha, 1) variate for each positive `alpha`. Neither tail ends.

        Marsaglia and Tsang's method (2000) draws Gamma(alpha + 1), and a factor U^(1/alpha) brings it down
        to Gamma(alpha). That factor stays a logarithm, because it underflows for small alphas.
        """
        if not np.all(np.isfinite(alpha) & (alpha > 0)):
            raise ValueError("alpha must be finite and greater than 0")
        centres = np.ravel(alpha) + 2 / 3

        def propose(index: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            centre, normal = centres[index], self.normal(index.shape)
            step = normal / np.sqrt(9 * centre)
            log_cube = 3 * np.log1p(np.where(step > -1, step, 0.0))
            log_chance = normal**2 / 2 + centre * (log_cube - np.expm1(log_cube))
            return np.log(centre) + log_cube, np.where(step > -1, log_chance, -np.inf)

        return self.by_rejection(propose, alpha.shape) + self.log_uniform(alpha.shape) / alpha

    def by_rejection(
        self, propose: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]], shape: Shape
    ) -> np.ndarray:
        """Rejection sampling. `propose(flat indices)` gives candidates and the log chance of keeping each."""
        result = np.empty(math.prod(shape))
        pending = np.arange(result.size)
        while pending.size:
            result[pending], log_chance = propose(pending)
            pending = pending[~(self.log_uniform(pending.shape) < log_chance)]
        return result.reshape(shape)

    def permutation(self, size: int) -> np.ndarray:
        """A uniformly random order of `range(size)`, by sorting 128-bit keys."""
        return np.lexsort(self.words((4, size)))
