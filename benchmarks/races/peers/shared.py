"""What the PyTorch contestants share, and the rate of its matrix product."""

import importlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from races import inputs
from races.timing import Runner

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def finished(step: Callable[[], object]) -> Callable[[], None]:
    def run() -> None:
        step()
        if DEVICE == "cuda":
            torch.cuda.synchronize()

    return run


def array(tensor: Any) -> np.ndarray:
    return np.array(tensor.detach().cpu())


def private_optimizer(optimizer: Any, batch: float, kind: str = "DPOptimizer") -> Any:
    return getattr(importlib.import_module("opacus.optimizers"), kind)(
        optimizer,
        noise_multiplier=inputs.NOISE_MULTIPLIER,
        max_grad_norm=inputs.CLIP_NORM,
        expected_batch_size=batch,
    )


def products(precision: str) -> Runner:
    rows, inner, columns = inputs.PRODUCT
    a, b = (
        torch.randn(shape, dtype=getattr(torch, precision), device=DEVICE)
        for shape in ((rows, inner), (inner, columns))
    )
    return Runner(finished(lambda: a @ b), flops=2 * rows * inner * columns)
