"""The results of `nvdp`, worded for a person or laid out for a program. Importing it loads no JAX."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from _dp_io import figures, messages
from _dp_io.privacy_record import PrivacyRecord

if TYPE_CHECKING:
    import numpy as np

    from nvdp_jax import Empirical, Evaluation, Model, Preview, Receiver, TokenEmpirical

_METRICS = {
    "accuracy": "Accuracy",
    "f1": "F1",
    "macro_f1": "macro F1",
    "pearson": "Pearson",
    "spearman": "Spearman",
    "score": "Mean score",
}


def guarantee(record: PrivacyRecord) -> str:
    from nvdp_jax._published import paper_networks

    if record.mechanism["name"] in paper_networks.NAMES:
        return f"{record.summary()} The published model has no certificate."
    return record.summary()


def task(receiver: Receiver) -> str:
    if receiver.tasks:
        return "; ".join(f"{name}, with {task(each)}" for name, each in receiver.tasks.items())
    if receiver.score_range is None:
        return f"the classes {', '.join(receiver.labels)}"
    low, high = receiver.score_range
    return f"scores from {low:g} to {high:g}"


def model(trained: Model) -> str:
    inputs = " and ".join(trained.text_columns) or trained.audio_column or trained.vector_column
    goal = "vectors for no task in particular" if trained.label_column is None else task(trained.receiver)
    privacy = trained.privacy
    releases = f"Its releases: {guarantee(privacy)}" if privacy.private else guarantee(privacy)
    weights = f"\nIts weights: {privacy.training.summary()}" if privacy.training else ""
    choice = f"{trained.choice}\n" if trained.choice else ""
    return f"{inputs} to {goal}.\n{choice}{releases}{weights}"


def predictions(receiver: Receiver, outputs: np.ndarray) -> tuple[Sequence[str], Iterable[Sequence[object]]]:
    """A table's header and rows. A row whose outputs are NaN has empty cells."""
    from scipy import special

    columns: dict[str, Sequence[object]] = {"row": range(len(outputs))}
    for ending, each in {f"_{name}": each for name, each in receiver.tasks.items()}.items() or [
        ("", receiver)
    ]:
        own, outputs = outputs[:, : each._task.outputs], outputs[:, each._task.outputs :]
        found = each._task.predictions(own)
        if each.labels:
            chances = zip(found, special.softmax(own, axis=1).max(axis=1), strict=True)
            columns[f"prediction{ending}"] = list(found)
            columns[f"confidence{ending}"] = [label and f"{chance:.4f}" for label, chance in chances]
        else:
            columns[f"prediction{ending}"] = [None if score is None else f"{score:.7g}" for score in found]
    return list(columns), zip(*columns.values(), strict=True)


def evaluation_json(found: Evaluation) -> dict[str, Any]:
    empirical = found.empirical._asdict() if found.empirical else None
    if empirical and empirical.get("equal_length"):
        empirical["equal_length"] = empirical["equal_length"]._asdict()
    certified = {"epsilon": found.certified.epsilon, "delta": found.certified.delta}
    return found._asdict() | {"certified": certified, "empirical": empirical}


def evaluation(found: Evaluation) -> str:
    from nvdp_jax import TokenEmpirical

    form = _form(found.metric)
    scores = ", ".join(_metric(name, value) for name, value in found.metrics.items())
    lines = [f"{scores} on {found.records} rows."]
    if found.score_std:
        lines[0] += f" One release's score varies by {found.score_std:{form}} (standard deviation)."
    if found.receiver_score != found.score:
        lines.append(
            f"That also reads the clean states. The release alone gives {found.receiver_score:{form}}."
        )
    lines.append(guarantee(found.certified))
    if found.empirical:
        lines.append(f"Empirical, for these rows only: {_divergences(found.empirical)}")
    if isinstance(found.empirical, TokenEmpirical):
        if found.empirical.equal_length:
            lines.append(f"Between rows of equal length: {_divergences(found.empirical.equal_length)}")
        lines.append(
            f"The papers' average of finite terms, not a bound: {found.empirical.papers_average:.3g}."
        )
    return "\n".join(lines)


def _metric(key: str, value: float) -> str:
    """With several tasks, a key is `METRIC_NAME`."""
    metric = next(name for name in _METRICS if f"{key}_".startswith(f"{name}_"))
    of_task = key.removeprefix(metric).replace("_", " of ", 1)
    return f"{_METRICS[metric]}{of_task} {value:{_form(metric)}}"


def _form(metric: str) -> str:
    return ".1%" if metric in ("accuracy", "f1", "macro_f1") else ".3f"


def shares_json(found: Mapping[str, Any]) -> dict[str, Any]:
    """With several tasks, each one's `shares` lie under `tasks`."""
    if isinstance(next(iter(found.values())), Mapping):
        return {"tasks": {name: shares_json(each) for name, each in found.items()}}
    return {"shares": {label: share._asdict() for label, share in found.items()}}


def shares(found: Mapping[str, Any], *, records: int, title: str = "Class") -> str:
    if isinstance(next(iter(found.values())), Mapping):
        return "\n\n".join(shares(each, records=records, title=name) for name, each in found.items())
    rows = [(label, f"{s.estimate:.1%}", f"{s.low:.1%} to {s.high:.1%}") for label, s in found.items()]
    return _aligned([(title, f"Share of {records} rows", "95% interval"), *rows])


def preview(found: Preview) -> str:
    form, name = _form(found.metric), _METRICS[found.metric]
    rows = [(mechanism, *(f"{score:{form}}" for score in row)) for mechanism, row in found.scores.items()]
    return (
        f"{name} on {found.records} rows set aside: {found.no_noise:{form}} with no noise, and "
        f"{found.guessing:{form}} by guessing. These figures are not private.\n"
        + _aligned([("Epsilon", *(f"{epsilon:g}" for epsilon in found.epsilons)), *rows])
    )


def draw_preview(found: Preview, path: Path) -> None:
    with figures.drawn(path, size=(6.5, 4)) as figure:
        axes = figure.subplots()
        for mechanism, row in found.scores.items():
            axes.plot(found.epsilons, row, "o-", label=mechanism)
        axes.axhline(found.no_noise, color="grey", linestyle="--", label="no noise")
        axes.axhline(found.guessing, color="grey", linestyle=":", label="guessing")
        axes.set(xscale="log", xlabel="epsilon", ylabel=f"{_METRICS[found.metric]} on {found.records} rows")
        axes.set_xticks(found.epsilons, [f"{epsilon:g}" for epsilon in found.epsilons])
        axes.minorticks_off()
        axes.legend()


def _aligned(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _divergences(found: Empirical | TokenEmpirical) -> str:
    return (
        f"greatest divergence of order {found.order:g} is {messages.rounded_up(found.max_divergence, 4)}, "
        f"{found.infinite_pairs:.1%} of {found.pairs} pairs are infinitely far apart, "
        f"Bayesian epsilon {messages.rounded_up(found.bayesian_epsilon, 4)}."
    )
