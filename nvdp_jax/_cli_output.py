"""The results of `nvdp`, worded for a person or laid out for a program. Importing it loads no JAX."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from _dp_io import messages
from _dp_io.privacy_record import PrivacyRecord

if TYPE_CHECKING:
    from nvdp_jax import Empirical, Evaluation, Model, Receiver, Release, TokenEmpirical

_METRICS = {
    "accuracy": "Accuracy",
    "f1": "F1",
    "macro_f1": "macro F1",
    "pearson": "Pearson",
    "spearman": "Spearman",
}


def guarantee(record: PrivacyRecord) -> str:
    from nvdp_jax._published import paper_networks

    if record.mechanism["name"] in paper_networks.NAMES:
        return f"{record.summary()} The published model has no certificate."
    return record.summary()


def task(receiver: Receiver) -> str:
    if receiver.score_range is None:
        return f"the classes {', '.join(receiver.labels)}"
    low, high = receiver.score_range
    return f"scores from {low:g} to {high:g}"


def model(trained: Model) -> str:
    inputs = " and ".join(trained.text_columns) or trained.audio_column
    goal = "vectors for no task in particular" if trained.label_column is None else task(trained.receiver)
    privacy = trained.privacy
    releases = f"Its releases: {guarantee(privacy)}" if privacy.private else guarantee(privacy)
    weights = f"\nIts weights: {privacy.training.summary()}" if privacy.training else ""
    return f"{inputs} to {goal}.\n{releases}{weights}"


def predictions(receiver: Receiver, release: Release) -> tuple[Sequence[str], list[Sequence[object]]]:
    """A table's header and rows."""
    if not receiver.labels:
        return ("row", "prediction"), [
            (row, f"{score:.7g}") for row, score in enumerate(receiver.predict(release))
        ]
    return ("row", "prediction", "confidence"), [
        (row, receiver.labels[chances.argmax()], f"{chances.max():.4f}")
        for row, chances in enumerate(receiver.probabilities(release))
    ]


def evaluation_json(found: Evaluation) -> dict[str, Any]:
    empirical = found.empirical._asdict() if found.empirical else None
    if empirical and empirical.get("equal_length"):
        empirical["equal_length"] = empirical["equal_length"]._asdict()
    certified = {"epsilon": found.certified.epsilon, "delta": found.certified.delta}
    return found._asdict() | {"certified": certified, "empirical": empirical}


def evaluation(found: Evaluation) -> str:
    from nvdp_jax import TokenEmpirical

    form = ".1%" if found.metric == "accuracy" else ".3f"
    scores = ", ".join(f"{_METRICS[name]} {value:{form}}" for name, value in found.metrics.items())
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


def _divergences(found: Empirical | TokenEmpirical) -> str:
    return (
        f"greatest divergence of order {found.order:g} is {messages.rounded_up(found.max_divergence, 4)}, "
        f"{found.infinite_pairs:.1%} of {found.pairs} pairs are infinitely far apart, "
        f"Bayesian epsilon {messages.rounded_up(found.bayesian_epsilon, 4)}."
    )
