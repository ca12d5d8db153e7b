"""The claim of arXiv 2603.09583 on GLUE: what clipping does to the score and the divergence. It resumes."""

import functools
from pathlib import Path
from typing import Annotated, Any

import typer

import nvdp_jax
from _dp_io import cli

from harness import choices, nvdp_runs, result_cache, tables
from sources import glue

app = cli.new_app(__doc__)


def columns(result: dict[str, Any]) -> dict[str, tables.Cell | str]:
    cells: dict[str, tables.Cell | str] = {
        "score": nvdp_runs.percent(result),
        "from the release alone": tables.Summary(100 * result["receiver_score"]),
        "non-finite steps": str(result["non_finite_steps"]),
    }
    if empirical := result["empirical"]:
        for prefix, found in {"": empirical, "equal length: ": empirical["equal_length"]}.items():
            if found:
                cells |= {
                    f"{prefix}max divergence": f"{found['max_divergence']:.4g}",
                    f"{prefix}infinite pairs": f"{found['infinite_pairs']:.1%}",
                    f"{prefix}Bayesian epsilon": f"{found['bayesian_epsilon']:.4g}",
                }
        cells["papers' average"] = f"{empirical['papers_average']:.3g}"
    return cells


@app.command()
def main(
    source: glue.Source,
    tasks: glue.Tasks = None,
    encoder: nvdp_runs.EncoderName = nvdp_runs.MINILM,
    variant: Annotated[list[str] | None, typer.Option(help="non-private, unclipped, clipped or vib.")] = None,
    freeze: Annotated[bool, typer.Option("--freeze", help="Leave the encoder as it is.")] = False,
    epochs: Annotated[int, typer.Option(min=1, help="The papers use 10, with early stopping.")] = 3,
    draws: Annotated[int, typer.Option(min=1)] = 5,
    limit: glue.Limit = None,
    scored_limit: glue.ScoredLimit = None,
    held_out: glue.HeldOut = False,
    out: nvdp_runs.Out = nvdp_runs.RUNS,
) -> None:
    load = functools.cache(lambda: nvdp_runs.encoder(encoder, out, max_tokens=128))

    def run(split: glue.Split, options: dict[str, Any]) -> dict[str, Any]:
        model = nvdp_jax.train(split.training, encoder=load(), **options)
        return nvdp_runs.evaluation(model, split.scored, draws=draws)

    table = {}
    scores: dict[str, dict[str, tables.Summary]] = {}
    for task in tasks or glue.TASKS:
        split = glue.load(source, task, limit=limit, scored_limit=scored_limit, held_out=held_out)
        variants = nvdp_runs.published_variants(*glue.TASKS[task].clipping)
        for name in choices.chosen(variant, [*variants], [*variants][:3]):
            options = variants[name] | {"freeze": freeze, "epochs": epochs}
            key = (encoder, split.name, options, draws)
            result = result_cache.remembered(out, key, functools.partial(run, split, options))
            table[f"{task}, {name}"] = columns(result)
            scores[task] = scores.get(task, {}) | {name: nvdp_runs.percent(result)}
    title = f"{Path(encoder).name}, {'frozen' if freeze else 'fine-tuned'}"
    tables.show(title, table)
    plot = out / f"paper-{title.replace(', ', '-')}.png"
    tables.draw(title, scores, plot, unit="accuracy or Pearson, %", baseline=0)


if __name__ == "__main__":
    cli.run(app)
