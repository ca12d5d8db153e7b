"""A benchmark's table, printed as Markdown and drawn as a plot."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

Table = Mapping[str, Mapping[str, Sequence[float]]]  # row -> column -> one value for each run


def publish(title: str, table: Table, plot: Path, *, unit: str, baseline: float) -> None:
    """Prints the mean and standard deviation of each cell's runs, and plots them as bars from `baseline`."""
    columns = list(dict.fromkeys(column for cells in table.values() for column in cells))
    print(f"\n{title}\n\n| | {' | '.join(columns)} |\n|{'---|' * (len(columns) + 1)}")
    for row, cells in table.items():
        print(f"| {row} | {' | '.join(_cell(cells.get(column, ())) for column in columns)} |", flush=True)

    figure = Figure(figsize=(10, 4), dpi=80, layout="constrained")
    axes, width = figure.subplots(), 0.8 / len(columns)
    for index, column in enumerate(columns):
        places, runs = zip(
            *((i, cells[column]) for i, cells in enumerate(table.values()) if column in cells), strict=True
        )
        heights = [np.mean(values) - baseline for values in runs]
        offset = (index - (len(columns) - 1) / 2) * width
        axes.bar(np.add(places, offset), heights, width, baseline, yerr=[*map(_spread, runs)], label=column)
    axes.axhline(baseline, color="black", linewidth=1)
    axes.use_sticky_edges = False
    axes.set_xticks(range(len(table)), list(table), rotation=20, horizontalalignment="right")
    axes.set(title=title, ylabel=unit)
    figure.legend(loc="outside right upper")
    plot.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(plot)


def _spread(runs: Sequence[float]) -> float:
    return float(np.std(runs, ddof=1)) if len(runs) > 1 else 0.0


def _cell(runs: Sequence[float]) -> str:
    if not runs:
        return ""
    return f"{round(float(np.mean(runs)), 1) + 0:.1f}" + (f" ± {_spread(runs):.1f}" if len(runs) > 1 else "")
