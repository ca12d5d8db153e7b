"""What it costs to protect the training rows too, for a cap at release epsilon 8. It resumes."""

import functools
from typing import Annotated, Any

import typer

import nvdp_jax
from _dp_io import cli

from harness import nvdp_runs, result_cache, tables
from sources import glue

DECLARED: dict[str, dict[str, Any]] = {
    "SST-2": {"classes": ["0", "1"], "text_columns": ["sentence"], "label_column": "label"},
    "QQP": {
        "classes": ["0", "1"],
        "text_columns": ["question1", "question2"],
        "label_column": "is_duplicate",
    },
    "STS-B": {"score_range": (0, 5), "text_columns": ["sentence1", "sentence2"], "label_column": "score"},
}

app = cli.new_app(__doc__)


@app.command()
def main(
    source: Annotated[str, typer.Argument(help="A folder of TASK/train.tsv and TASK/dev.tsv.")],
    encoder: nvdp_runs.EncoderName = nvdp_runs.MINILM,
    epsilon: Annotated[list[float] | None, typer.Option(help="Of training; by default 1 and 8.")] = None,
    limit: glue.Limit = None,
    held_out: glue.HeldOut = False,
    out: nvdp_runs.Out = nvdp_runs.RUNS,
) -> None:
    load = functools.cache(lambda: nvdp_runs.encoder(encoder, out))

    def run(split: glue.Split, options: dict[str, Any]) -> dict[str, Any]:
        model = nvdp_jax.train(
            split.training, encoder=load(), release_epsilon=8.0, mechanism="cap", **options
        )
        return nvdp_runs.evaluation(model, split.scored)

    table: dict[str, dict[str, tables.Summary]] = {}
    for task, declared in DECLARED.items():
        split = glue.load(source, task, limit=limit, held_out=held_out)
        for value in epsilon or (1.0, 8.0):
            options = declared | {"train_epsilon": value}
            result = result_cache.remembered(
                out, (encoder, split.name, options), functools.partial(run, split, options)
            )
            table.setdefault(f"training epsilon {value:g}", {})[task] = nvdp_runs.percent(result)
    plot = out / "private-training.png"
    tables.publish(
        "Private training, at release epsilon 8", table, plot, unit="accuracy or Pearson, %", baseline=0
    )


if __name__ == "__main__":
    cli.run(app)
