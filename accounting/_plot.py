"""A plot of epsilon against steps or noise."""

import dataclasses
from pathlib import Path

import numpy as np

from _dp_io import figures
from accounting._epsilon.composition import composed_epsilon
from accounting._epsilon.events import GaussianSums, PoissonSteps

_POINTS = 16


def plot_epsilon(
    mechanism: GaussianSums | PoissonSteps,
    path: str | Path,
    *,
    delta: float,
    adjacency: str,
    against: str = "steps",
) -> list[tuple[float, float]]:
    """Writes a new PNG, PDF or SVG file, and returns its points. Needs the `plot` extra.

    `against` is "steps", from 1 to the mechanism's steps or uses; or "noise", from half to twice its noise
    multiplier.
    """
    if not isinstance(mechanism, GaussianSums | PoissonSteps):
        raise ValueError(f"mechanism must be a GaussianSums or a PoissonSteps, got {mechanism!r}")
    if against == "noise":
        field, values = "noise_multiplier", mechanism.noise_multiplier * np.geomspace(0.5, 2, _POINTS + 1)
    elif against == "steps":
        field = "steps" if isinstance(mechanism, PoissonSteps) else "uses"
        # Evenly spaced in their square root, since epsilon rises fastest at the start.
        values = np.unique(np.ceil(np.linspace(1, getattr(mechanism, field) ** 0.5, _POINTS) ** 2 - 1e-6))
        values = values.astype(int)
    else:
        raise ValueError(f"against must be steps or noise, got {against!r}")
    settings = dataclasses.asdict(mechanism)
    with figures.drawn(Path(path), size=(6.5, 4)) as figure:
        points = []
        for value in values.tolist():
            varied = dataclasses.replace(mechanism, **{field: value})
            points.append((value, composed_epsilon([varied], delta=delta, adjacency=adjacency)))
        fixed = [f"{name} {value}" for name, value in settings.items() if name != field]
        axes = figure.subplots()
        axes.plot(*zip(*points, strict=True), "o-", markersize=3)
        axes.set(xlabel=field.replace("_", " "), ylabel=f"epsilon at delta {delta:g}", ylim=(0, None))
        axes.set_title(", ".join([*fixed, adjacency]), fontsize="medium")
        axes.grid(alpha=0.3)
    return points
