"""A benchmark's table, printed as Markdown and drawn as a plot."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure


class Summary(NamedTuple):
    mean: float
    spread: float | None = None  # the standard deviation, if there are several runs


Cell = Summary | Sequence[float]  # a summary, or one value for each run
Table = Mapping[str, Mapping[str, Cell]]  # row -> column -> cell


def summary(cell: Cell) -> Summary:
    if isinstance(cell, Summary):
        return cell
    return Summary(float(np.mean(cell)), float(np.std(cell, ddof=1)) if len(cell) > 1 else None)


def text(cell: Cell) -> str:
    mean, spread = summary(cell)
    return f"{round(mean, 1) + 0:.1f}" + ("" if spread is None else f" ± {spread:.1f}")


def show(title: str, table: Mapping[str, Mapping[str, Cell | str]]) -> None:
    columns = _columns(table)
    print(f"\n{title}\n\n| | {' | '.join(columns)} |\n|{'---|' * (len(columns) + 1)}")
    for row, cells in table.items():
        found = (cells.get(column, "") for column in columns)
        print(f"| {row} | {' | '.join(c if isinstance(c, str) else text(c) for c in found)} |", flush=True)


def draw(title: str, table: Table, plot: Path, *, unit: str, baseline: float) -> None:
    """Plots each cell's mean and standard deviation as a bar from `baseline`."""
    figure, columns = Figure(figsize=(10, 4), dpi=80, layout="constrained"), _columns(table)
    axes, width = figure.subplots(), 0.8 / len(columns)
    for index, column in enumerate(columns):
        bars = {i: summary(cells[column]) for i, cells in enumerate(table.values()) if column in cells}
        places = np.add([*bars], (index - (len(columns) - 1) / 2) * width)
        heights, spreads = zip(
            *((mean - baseline, spread or 0) for mean, spread in bars.values()), strict=True
        )
        axes.bar(places, heights, width, baseline, yerr=spreads, label=column)
    axes.axhline(baseline, color="black", linewidth=1)
    axes.use_sticky_edges = False
    axes.set_xticks(range(len(table)), list(table), rotation=20, horizontalalignment="right")
    axes.set(title=title, ylabel=unit)
    figure.legend(loc="outside right upper")
    plot.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(plot)


def draw_lines(title: str, table: Table, records: Sequence[int], plot: Path, *, unit: str) -> None:
    """Plots each row's means against the numbers of records that its columns stand for."""
    figure = Figure(figsize=(7, 4), dpi=80, layout="constrained")
    axes = figure.subplots()
    for row, cells in table.items():
        axes.semilogx(records, [summary(cell).mean for cell in cells.values()], marker="o", label=row)
    axes.axhline(0, color="black", linewidth=1)
    axes.set_xticks(records, _columns(table))
    axes.set(title=title, xlabel="records", ylabel=unit)
    axes.legend()
    plot.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(plot)


def publish(title: str, table: Table, plot: Path, *, unit: str, baseline: float) -> None:
    show(title, table)
    draw(title, table, plot, unit=unit, baseline=baseline)


def _columns(table: Mapping[str, Mapping[str, object]]) -> list[str]:
    return list(dict.fromkeys(column for cells in table.values() for column in cells))
