"""The results of `dp-tta`'s commands, as JSON for a program and as text for a person."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tta_jax

_MOST_CLASSES_SHOWN = 20


def judged_json(found: "tta_jax.Adaptation | tta_jax.Comparison") -> dict[str, Any]:
    verdict = found.verdict and found.verdict.to_dict()
    return {"records": found.records, "privacy": found.privacy, "verdict": verdict}


def judged_text(found: "tta_jax.Adaptation | tta_jax.Comparison") -> str:
    from _dp_io.privacy_record import PrivacyRecord  # here, to keep `--help` quick

    lines = [PrivacyRecord.from_dict(found.privacy, source=Path()).summary()]
    if found.verdict:
        lines += [f"Verdict: {found.verdict.outcome}.", *(f"- {reason}" for reason in found.verdict.reasons)]
    return "\n".join(lines)


def evaluation_json(found: "tta_jax.Evaluation") -> dict[str, Any]:
    def by_class(
        balanced: float | None, classes: "Mapping[str, tta_jax.ClassScore] | None"
    ) -> dict[str, Any]:
        scores = {
            label: {
                name: value for name, value in score._asdict().items() if name != "auc" or value is not None
            }
            for label, score in (classes or {}).items()
        }
        return {"balanced_accuracy": balanced, "classes": scores}

    result: dict[str, Any] = {"metric": "accuracy", **found.accuracy._asdict(), "records": found.records}
    result |= by_class(found.balanced_accuracy, found.classes)
    if found.source and found.gain:
        result["source"] = found.source._asdict() | by_class(
            found.source_balanced_accuracy, found.source_classes
        )
        result["gain"] = found.gain._asdict()
    return result


def evaluation_text(found: "tta_jax.Evaluation") -> str:
    lines = [f"Accuracy on {found.records} images, with 95% intervals (not private):"]
    for name, estimate in {"model": found.accuracy, "source": found.source, "gain": found.gain}.items():
        if estimate:
            low, high = estimate.interval
            lines.append(f"  {name:<7}{estimate.score:6.1%}  ({low:.1%} to {high:.1%})")
    lines.append(f"Balanced accuracy: {found.balanced_accuracy:.1%}")
    if found.source:
        lines[-1] += f" (source {found.source_balanced_accuracy:.1%})"
    return "\n".join([*lines, *_class_table(found)])


def _class_table(found: "tta_jax.Evaluation") -> list[str]:
    classes, source = dict(found.classes or {}), found.source_classes
    heading = "Each class:"
    if len(classes) > _MOST_CLASSES_SHOWN:
        heading = f"The {_MOST_CLASSES_SHOWN} classes with the lowest recall (--json has all):"
        present = [(label, score) for label, score in classes.items() if score.support]
        present.sort(key=lambda item: (item[1].recall, -item[1].support))
        classes = dict(present[:_MOST_CLASSES_SHOWN])
    columns = {
        "recall": [score.recall for score in classes.values()],
        "source recall": [source[label].recall if source and label in source else None for label in classes],
        "precision": [score.precision for score in classes.values()],
        "AUC": [score.auc for score in classes.values()],
    }
    columns = {name: values for name, values in columns.items() if set(values) != {None}}
    lines = [heading, "  images" + "".join(f"  {name:>6}" for name in columns)]
    for row, (label, score) in enumerate(classes.items()):
        cells = {
            name: "-" if values[row] is None else f"{values[row]:.1%}" for name, values in columns.items()
        }
        shares = "".join(f"  {cell:>{max(6, len(name))}}" for name, cell in cells.items())
        lines.append(f"  {score.support:>6}{shares}  {label}")
    return lines


def description_text(found: Mapping[str, Any], *, list_all: bool) -> str:
    (height, width, channels), labels, parameters = found["input_shape"], found["labels"], found["parameters"]
    shown = "; ".join(labels[:_MOST_CLASSES_SHOWN]) + ("; ..." if len(labels) > _MOST_CLASSES_SHOWN else "")
    kind = "any number" if found["multi_label"] else "one"
    adapted = [parameter for parameter in parameters if parameter["adapted"]]
    values, total = (sum(parameter["size"] for parameter in group) for group in (adapted, parameters))
    return "\n".join(
        [
            f"Input: {width} x {height} pixels, {'grey' if channels == 1 else 'colour'}",
            f"Classes: {len(labels)}, {kind} for each image: {shown}",
            f"Adapted (*): {values:,} of {total:,} values, in {len(adapted)} of {len(parameters)} parameters",
            *(
                f"{'*' if parameter['adapted'] else ' '} {parameter['name']} {list(parameter['shape'])}"
                for parameter in (parameters if list_all else adapted)
            ),
        ]
    )
