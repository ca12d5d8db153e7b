"""The table and the plot of the papers' comparison. Runs that differ only in their seed share a row."""

import math
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from harness import nvdp_runs, tables
from harness.paper_runs import DEV, HELD_OUT, PLAIN, Result, Run

Groups = Mapping[Run, Sequence[Mapping[str, Result]]]  # a run with seed 0 -> the results of each seed

_MARGIN = 3  # points of score around a panel's runs, so that a difference within the noise looks small
_LEGEND_LINE = 0.25  # inches
_MARKERS = {"unclipped": "o", "clipped": "s", "mean-rule": "^", "std-rule": "v", "alpha-rule": "D"}


def by_setting(results: Mapping[Run, Mapping[str, Result]]) -> Groups:
    groups: dict[Run, list[Mapping[str, Result]]] = {}
    for run, found in results.items():
        groups.setdefault(run._replace(seed=0), []).append(found)
    return groups


def show(title: str, groups: Groups) -> None:
    rows = {f"{_series(run)}, {run.task}, {run.variant}": _cells(seeds) for run, seeds in groups.items()}
    tables.show(title, rows)


def _series(run: Run) -> str:
    """The encoder, and those settings that are not the usual ones."""
    start = [] if run.start == "ours" else [f"{run.start} start"]
    weight = [] if run.kl_weight is None else [f"KL {run.kl_weight:g}"]
    return ", ".join([Path(run.encoder).name, *start, *weight])


def _scores(results: Sequence[Result]) -> list[float]:
    return [nvdp_runs.percent(result).mean for result in results]


def _cells(seeds: Sequence[Mapping[str, Result]]) -> dict[str, tables.Cell | str]:
    dev = [seed[DEV] for seed in seeds]
    cells: dict[str, tables.Cell | str] = {"seeds": str(len(seeds))}
    if HELD_OUT in seeds[0]:
        cells["held-out score"] = _scores([seed[HELD_OUT] for seed in seeds])
    cells |= {
        "score": _scores(dev),
        "best seed": [max(_scores(dev))],
        "non-finite steps": str(sum(result["non_finite_steps"] for result in dev)),
        "CPU minutes a run": f"{statistics.mean(result['cpu_seconds'] for result in dev) / 60:.0f}",
    }
    if not dev[0]["empirical"]:
        return cells
    cells["from the release alone"] = [100 * result["receiver_score"] for result in dev]
    all_pairs = [result["empirical"] for result in dev]
    cells["papers' average"] = _span([found["papers_average"] for found in all_pairs])
    cells |= _divergences(all_pairs, "")
    if all_pairs[0]["equal_length"]:
        cells |= _divergences([found["equal_length"] for found in all_pairs], "equal length: ")
    return cells


def _divergences(seeds: Sequence[Mapping[str, Any]], prefix: str) -> dict[str, tables.Cell | str]:
    return {
        f"{prefix}worst divergence": _span([found["max_divergence"] for found in seeds]),
        f"{prefix}infinite pairs, %": _span([100 * found["infinite_pairs"] for found in seeds]),
        f"{prefix}Bayesian epsilon": _span([found["bayesian_epsilon"] for found in seeds]),
    }


def _span(values: Sequence[float]) -> str:
    """From the least seed to the greatest. Seeds differ so much, often infinitely, that a mean misleads."""
    least, greatest = _figure(min(values)), _figure(max(values))
    return least if least == greatest else f"{least} to {greatest}"


def _figure(value: float) -> str:
    """Three significant digits, with no exponent for a large value."""
    return f"{float(f'{value:.3g}'):,.0f}" if 1000 <= value < math.inf else f"{value:.3g}"


def draw(title: str, groups: Groups, plot: Path) -> None:
    """A panel for each task, with a point for each run: its score against the papers' average."""
    tasks = list(dict.fromkeys(run.task for run in groups))
    series = list(dict.fromkeys(map(_series, groups)))
    colours = dict(zip(series, colormaps["turbo"](np.linspace(0.1, 0.9, len(series))), strict=True))
    variants = {run.variant: _style(run.variant, seeds[0][DEV]) for run, seeds in groups.items()}
    legend = [
        *(Patch(color=colour, label=name) for name, colour in colours.items()),
        *(Line2D([], [], color="black", label=name, **style) for name, style in variants.items()),
    ]
    size = 3 + 3.2 * len(tasks), max(4.2, _LEGEND_LINE * len(legend))
    figure = Figure(figsize=size, dpi=80, layout="constrained")
    panels = dict(zip(tasks, figure.subplots(1, len(tasks), sharex=True, squeeze=False)[0], strict=True))
    for run, seeds in groups.items():
        style = variants[run.variant] | {"color": colours[_series(run)]}
        _draw_setting(panels[run.task], [seed[DEV] for seed in seeds], style)
    for task, axes in panels.items():
        axes.set(title=task, xscale="log", xlabel="divergence, as the papers average it")
        axes.tick_params(which="minor", labelbottom=False)
        low, high = axes.get_ylim()
        axes.set_ylim(low - _MARGIN, high + _MARGIN)
    figure.suptitle(title)
    figure.supylabel("accuracy or Pearson, %", fontsize="medium")
    figure.legend(handles=legend, loc="outside right center", fontsize="small")
    plot.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(plot)


def _style(variant: str, result: Result) -> dict[str, Any]:
    if not result["empirical"]:
        return {"linestyle": "--" if variant == PLAIN else ":"}
    fill = "none" if variant == "unclipped" else "full"
    return {"linestyle": "", "marker": _MARKERS.get(variant, "*"), "fillstyle": fill}


def _draw_setting(axes: Axes, results: Sequence[Result], style: Mapping[str, Any]) -> None:
    scores = _scores(results)
    if results[0]["empirical"]:
        axes.plot([result["empirical"]["papers_average"] for result in results], scores, **style)
    else:  # a model without noise has no divergence, and is a level to compare with
        axes.axhline(statistics.mean(scores), **style)
