"""The claim of arXiv 2603.09583 on GLUE: what clipping does to the score and the divergence. It resumes.

Every combination of the options that can be repeated is trained.
"""

import itertools
import sys
from collections.abc import Sequence
from typing import Annotated, NamedTuple

import typer

from _dp_io import checks, cli
from nvdp_jax.encoders import _load

from harness import choices, nvdp_runs, paper_report, paper_runs, paper_starts
from harness.paper_runs import PLAIN, Run
from sources import glue

app = cli.new_app(__doc__)

VARIANTS = [*paper_runs.variants("MRPC")]
COMPARED = (PLAIN, "unclipped", "clipped")
# Fine-tuning rates for these short runs, chosen on held-out rows. Other encoders take the rate of `train`.
RATES = {nvdp_runs.MINILM: 1.5e-4}


class Grid(NamedTuple):
    """What is trained where the options do not say."""

    encoders: Sequence[str]
    tasks: Sequence[str]
    starts: Sequence[str]
    kl_weights: Sequence[float | None]
    seeds: int
    epochs: int


SMALL = Grid((nvdp_runs.MINILM,), ("MRPC", "STS-B", "RTE"), ("ours",), (None,), seeds=2, epochs=2)
PAPERS = Grid(
    ("google-bert/bert-base-uncased", "google-bert/bert-large-uncased", "FacebookAI/roberta-base"),
    ("MRPC", "STS-B", "RTE", "QNLI", "SST-2"),
    ("random",),
    (1e-3, 1e-2, 1e-1, 1.0),
    seeds=5,
    epochs=10,
)


def runs_of(grid: Grid, variants: Sequence[str], *, learning_rate: float | None, freeze: bool) -> list[Run]:
    """Seed by seed, so that a grid that is stopped early has a run of every setting."""
    combinations = itertools.product(
        range(grid.seeds), grid.encoders, grid.tasks, grid.starts, grid.kl_weights, variants
    )
    rates = {} if freeze else RATES
    if learning_rate is not None:
        rates = dict.fromkeys(grid.encoders, checks.positive("the learning rate", learning_rate))
    runs = (
        Run(encoder, task, variant, grid.epochs, seed, start, kl_weight, rates.get(encoder), freeze)
        for seed, encoder, task, start, kl_weight, variant in combinations
    )
    return list(dict.fromkeys(run.without_idle_settings() for run in runs))


@app.command()
def main(
    source: glue.Source,
    full_grid: Annotated[
        bool, typer.Option("--full-grid", help="Take the paper's grid for every option that is not given.")
    ] = False,
    tasks: glue.Tasks = None,
    encoder: Annotated[list[str] | None, typer.Option(help="A folder or Hugging Face id.")] = None,
    variant: Annotated[list[str] | None, typer.Option(help=f"{', '.join(VARIANTS)}.")] = None,
    start: Annotated[
        list[str] | None, typer.Option(help=f"The NVIB layer's: {', '.join(paper_starts.STARTS)}.")
    ] = None,
    kl_weight: Annotated[list[float] | None, typer.Option(min=0, help="By default that of train.")] = None,
    learning_rate: Annotated[float | None, typer.Option(help="By default it suits the encoder.")] = None,
    seeds: Annotated[int | None, typer.Option(min=1, help="How many; by default 2.")] = None,
    epochs: Annotated[int | None, typer.Option(min=1, help="By default 2. Over 3 may stop early.")] = None,
    freeze: Annotated[bool, typer.Option("--freeze", help="Leave the encoder as it is.")] = False,
    draws: Annotated[int, typer.Option(min=1)] = 5,
    limit: glue.Limit = None,
    scored_limit: glue.ScoredLimit = None,
    held_out: glue.HeldOut = False,
    finished: Annotated[
        bool, typer.Option("--finished", help="Train nothing, and report the runs that have finished.")
    ] = False,
    out: nvdp_runs.Out = nvdp_runs.RUNS,
) -> None:
    usual = PAPERS if full_grid else SMALL
    grid = Grid(
        encoders=encoder or usual.encoders,
        tasks=choices.chosen(tasks, [*glue.TASKS], usual.tasks),
        starts=choices.chosen(start, [*paper_starts.STARTS], usual.starts),
        kl_weights=kl_weight or usual.kl_weights,
        seeds=seeds or usual.seeds,
        epochs=epochs or usual.epochs,
    )
    variants = choices.chosen(variant, VARIANTS, COMPARED)
    runs = runs_of(grid, variants, learning_rate=learning_rate, freeze=freeze)
    runner = paper_runs.Runner(
        source=source, out=out, draws=draws, held_out=held_out, limit=limit, scored_limit=scored_limit
    )
    waiting = [run for run in runs if not runner.is_finished(run)]
    if finished:
        if not (runs := [run for run in runs if run not in waiting]):
            raise ValueError(f"none of these runs has finished in {out}")
    else:
        for name in dict.fromkeys(run.encoder for run in waiting):
            _load.identify(name)  # a wrong name is refused now, and not hours into the grid
        for count, run in enumerate(waiting, 1):
            print(f"Run {count} of {len(waiting)}: {run}", file=sys.stderr)
            runner.results(run)
    groups = paper_report.by_setting({run: runner.results(run) for run in runs})
    title = f"The papers' model, {'frozen' if freeze else 'fine-tuned'}"
    paper_report.show(title, groups)
    paper_report.draw(title, groups, out / "paper.png")


if __name__ == "__main__":
    cli.run(app)
