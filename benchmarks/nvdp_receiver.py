"""Heads that a receiver fits on releases: for the owner's task, and for another one. It resumes."""

import functools
from collections.abc import Callable
from typing import Annotated, Any

import typer

import nvdp_jax
from _dp_io import cli

from harness import nvdp_runs, result_cache, tables
from sources import glue

RELEASED = 4000

app = cli.new_app(__doc__)


@app.command()
def main(
    source: glue.Source,
    encoder: nvdp_runs.EncoderName = nvdp_runs.MINILM,
    epsilon: Annotated[float, typer.Option(help="Of each release.")] = 8.0,
    held_out: glue.HeldOut = False,
    out: nvdp_runs.Out = nvdp_runs.RUNS,
) -> None:
    load = functools.cache(lambda: nvdp_runs.encoder(encoder, out))
    splits = {task: glue.load(source, task, held_out=held_out) for task in ("SST-2", "QQP", "STS-B")}

    def halves(task: str) -> tuple[glue.Rows, glue.Rows]:
        """The owner's training rows, and the others, which are released."""
        rows = splits[task].training
        cut = len(rows) - min(RELEASED, len(rows) // 2)
        return rows[:cut], rows[cut:]

    @functools.cache
    def model(task: str, agnostic: bool = False) -> nvdp_jax.Model:
        return nvdp_jax.train(
            halves(task)[0], encoder=load(), release_epsilon=epsilon, mechanism="cap", task_agnostic=agnostic
        )

    def score(owner: nvdp_jax.Model, task: str, label_epsilon: float | None = None) -> dict[str, Any]:
        rows, columns = halves(task)[1], model(task).text_columns
        release = owner.release(rows, text_columns=columns, label_epsilon=label_epsilon)
        receiver = nvdp_jax.fit(release, None if label_epsilon else rows)
        label_column = model(task).label_column
        return nvdp_runs.evaluation(
            owner, splits[task].scored, receiver=receiver, text_columns=columns, label_column=label_column
        )

    # A model for pairs releases only pairs, so the two tasks on pairs stand in for each other.
    other = {"QQP": "STS-B", "STS-B": "QQP"}
    runs: dict[str, Callable[[str], dict[str, Any]]] = {
        "the shipped head": lambda task: nvdp_runs.evaluation(model(task), splits[task].scored),
        "own labels": lambda task: score(model(task), task),
        "randomised labels, eps 1": lambda task: score(model(task), task, 1.0),
        "a model for the other task": lambda task: score(model(other[task]), task),
        "a task-agnostic model": lambda task: score(model(task, True), task),
    }
    table: dict[str, dict[str, tables.Summary]] = {name: {} for name in runs}
    for task, split in splits.items():
        for name, run in runs.items():
            if task in other or "other" not in name:
                key = ("receiver", encoder, split.name, epsilon, name)
                table[name][task] = nvdp_runs.percent(
                    result_cache.remembered(out, key, functools.partial(run, task))
                )
    title = f"A receiver's own head, at epsilon {epsilon:g}"
    tables.publish(title, table, out / "receiver.png", unit="accuracy or Pearson, %", baseline=0)


if __name__ == "__main__":
    cli.run(app)
