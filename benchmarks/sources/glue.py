"""Six GLUE tasks (Wang et al. 2019), from their TSV files or from tensorflow-datasets."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
import typer

from _dp_io.tables import reading

Rows = Sequence[Mapping[str, Any]]


class Task(NamedTuple):
    tfds_name: str
    # (mean norm, greatest pseudo-count) in the authors' BERT-large scripts. They give none for QQP.
    clipping: tuple[float, float]
    max_tokens: int = 128  # in those scripts


TASKS = {
    "SST-2": Task("sst2", (3, 1), max_tokens=512),
    "MRPC": Task("mrpc", (3, 0.7)),
    "RTE": Task("rte", (6, 0.6)),
    "STS-B": Task("stsb", (10, 1)),
    "QNLI": Task("qnli", (7, 1), max_tokens=512),
    "QQP": Task("qqp", (3, 0.7)),
}

Source = Annotated[str, typer.Argument(help="A folder of TASK/train.tsv and TASK/dev.tsv; or tfds.")]
Tasks = Annotated[
    list[str] | None, typer.Option("--task", help=f"{', '.join(TASKS)}. Repeat it for several.")
]
Limit = Annotated[int | None, typer.Option("--rows", min=2, help="At most this many training rows.")]
ScoredLimit = Annotated[int | None, typer.Option("--scored", min=2, help="At most this many scored rows.")]
HeldOut = Annotated[
    bool, typer.Option("--held-out", help="Score on training rows set aside, to choose settings.")
]


class Split(NamedTuple):
    name: str  # tells these rows from any others, for resuming
    training: Rows
    scored: Rows


def load(
    source: str,
    task: str,
    *,
    limit: int | None = None,
    scored_limit: int | None = None,
    held_out: bool = False,
) -> Split:
    if task not in TASKS:
        raise ValueError(f"unknown task '{task}'; choose from {', '.join(TASKS)}")

    def read(file: str, split: str) -> Rows:
        if source == "tfds":
            return reading.read(f"tfds:glue/{TASKS[task].tfds_name}:{split}").rows
        return reading.read(Path(source, task, file)).rows

    training = read("train.tsv", "train")
    training, scored = _set_aside(training) if held_out else (training, read("dev.tsv", "validation"))
    training, scored = _some(training, limit), _some(scored, scored_limit)
    return Split(f"{task}/{len(training)}/{len(scored)}/{held_out}", training, scored)


def _some(rows: Rows, limit: int | None) -> Rows:
    if limit is None or limit >= len(rows):
        return rows
    return [rows[row] for row in np.random.default_rng(0).permutation(len(rows))[:limit]]


def _set_aside(rows: Rows) -> tuple[Rows, Rows]:
    order = np.random.default_rng(0).permutation(len(rows))
    if "sentence" not in rows[0] or "question" in rows[0]:
        aside, kept = np.split(order, [len(rows) // 8])
        return [rows[row] for row in kept], [rows[row] for row in aside]
    # SST-2's rows are overlapping phrases. Long ones are set aside, and any sharing four words with them go.
    words = [row["sentence"].split() for row in rows]
    runs = [{tuple(text[start : start + 4]) for start in range(len(text) - 3)} for text in words]
    long = [row for row in order if len(words[row]) >= 12][:900]
    taken = set().union(*(runs[row] for row in long))
    return [row for row, own in zip(rows, runs, strict=True) if not own & taken], [rows[row] for row in long]
