"""Timing contestants in turn, each in a process of its own so that memory and thread pools stay apart."""

import contextlib
import functools
import importlib
import importlib.util
import itertools
import multiprocessing
import os
import resource
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from _dp_io import messages

_LEAST_SECONDS = 0.5  # a quicker step is repeated
_ENVIRONMENT = {
    "JAX_COMPILATION_CACHE_DIR": "",
    "JAX_DEFAULT_MATMUL_PRECISION": "highest",  # as PyTorch has it for float32
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
}


class Runner(NamedTuple):
    """What a contestant's builder returns."""

    step: Callable[[], object]  # returns once the work is done
    result: Callable[[], np.ndarray] | None = None  # called after the first step
    flops: float | None = None  # of the matrix products in one step


class Contestant(NamedTuple):
    team: str  # a target compares the best entry of each team
    builder: str  # MODULE.FUNCTION, imported in the worker alone
    options: Mapping[str, Any] = {}
    setting: str = ""
    computes: str | None = None  # contestants that name the same thing must agree on it
    share: float = 1.0  # the part of the work that a step does; its time is scaled up to the whole
    needs: Sequence[str] = ()  # the modules without which it is left out

    @property
    def missing(self) -> list[str]:
        return [name for name in self.needs if importlib.util.find_spec(name) is None]


class Measured(NamedTuple):
    seconds: list[float]  # one for each round, compilation aside
    compile: float
    memory: float  # peak bytes: on the accelerator if there is one
    flops: float | None
    disagreement: float | None  # relative to the first contestant that computes the same thing


def measure(contestants: Sequence[Contestant], *, rounds: int, tolerance: float) -> list[Measured]:
    """Warms each contestant up, checks the results against each other, and times them round-robin."""
    with contextlib.ExitStack() as stack:
        # Only one process can hold a TPU, so there a peak covers the earlier contestants too.
        workers = [stack.enter_context(_worker()) for _ in contestants[: 1 if device()[0] == "tpu" else None]]
        entries = list(enumerate(zip(itertools.cycle(workers), contestants)))
        firsts: dict[str, np.ndarray] = {}
        found = []
        for index, (own, contestant) in messages.progress(entries, "Warming up"):
            result, *figures = own.submit(_start, index, contestant).result()
            gap = None
            if contestant.computes:
                first = firsts.setdefault(contestant.computes, result)
                gap = float(np.linalg.norm(result - first) / np.linalg.norm(first))
                if not gap <= tolerance:
                    raise ValueError(
                        f"{contestant.team} computes another {contestant.computes}: {gap:.2g} away"
                    )
            found.append(Measured([], figures[0], figures[1], figures[2], gap))
        for index, (own, contestant) in messages.progress(entries * rounds, "Timing"):
            found[index].seconds.append(own.submit(_time, index).result() / contestant.share)
    return found


@functools.cache
def device() -> tuple[str, str]:
    """JAX's platform and kind of device, asked of another process so that this one holds none."""
    with _worker() as worker:
        return worker.submit(_device).result()


def _worker() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


# What follows runs in the workers.
_RUNNERS: dict[int, Runner] = {}
_COMPILING: list[tuple[float, float]] = []


def _device() -> tuple[str, str]:
    os.environ |= _ENVIRONMENT
    first = importlib.import_module("jax").devices()[0]
    return first.platform, first.device_kind


def _start(index: int, contestant: Contestant) -> tuple[Any, ...]:
    os.environ |= _ENVIRONMENT
    module, _, name = contestant.builder.rpartition(".")
    build = getattr(importlib.import_module(module), name)
    if (jax := sys.modules.get("jax")) and not _RUNNERS:
        jax.monitoring.register_event_time_span_listener(_note)
    runner = _RUNNERS[index] = build(**contestant.options)
    _COMPILING.clear()
    runner.step()
    figures = _compiling(), _peak_memory(), runner.flops
    return runner.result() if runner.result else None, *figures


def _note(event: str, start: float, end: float, **_: object) -> None:
    if event.startswith("/jax/core/compile/"):
        _COMPILING.append((start, end))


def _compiling() -> float:
    """Seconds spent tracing, lowering and compiling. Their spans nest."""
    total = reached = 0.0
    for start, end in sorted(_COMPILING):
        total, reached = total + max(0.0, end - max(start, reached)), max(reached, end)
    return total


def _time(index: int) -> float:
    _COMPILING.clear()
    start, steps = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < _LEAST_SECONDS:
        _RUNNERS[index].step()
        steps += 1
    return (elapsed - _compiling()) / steps


def _peak_memory() -> float:
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        return float(torch.cuda.max_memory_allocated())
    if (jax := sys.modules.get("jax")) and (stats := jax.devices()[0].memory_stats()):
        return float(stats["peak_bytes_in_use"])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
