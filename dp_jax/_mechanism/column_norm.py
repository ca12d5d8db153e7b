"""How far one record can move the draws behind buffered Toeplitz noise."""

import numpy as np


def squared(decays: np.ndarray, weights: np.ndarray) -> float:
    """The largest squared column norm of the noising matrix's inverse, over an endless run.

    Every column is (1, c_1, c_2, ...) shifted down, with c_k the sum over buffers of weight * decay^(k - 1).
    Its squares are geometric series. None is negative, so no digits cancel.
    """
    return 1 + float(weights @ (1 / (1 - np.outer(decays, decays))) @ weights)
