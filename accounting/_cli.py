"""The `dp-account` command."""

from pathlib import Path
from typing import Annotated, Any

import typer

import accounting
from _dp_io import cli, messages
from accounting._ledger import summary
from accounting._statements import finding

app = cli.new_app("Convert between Gaussian noise and epsilon, read a ledger, and explain a guarantee.")

Noise = Annotated[
    float, typer.Option("--noise-multiplier", help="Noise deviation on the sum, in clip norms.")
]
Delta = Annotated[float, typer.Option(help="Probability allowed beyond the epsilon bound.")]
Adjacency = Annotated[str, typer.Option(help="replace_one, add_remove or zero_out.")]
Uses = Annotated[int, typer.Option(help="How many times one record appears.")]
Independent = Annotated[
    bool,
    typer.Option("--independent", help="Each use is in a different sum, and the sums' noise is independent."),
]
Rate = Annotated[
    float | None, typer.Option(help="Each record's chance of being in a step's secret Poisson sample.")
]
Steps = Annotated[int | None, typer.Option(help="How many Poisson samples are drawn.")]


def _repeats(uses: int, independent: bool, sampling_rate: float | None, steps: int | None) -> dict[str, Any]:
    """How often a record is used: the arguments of `epsilon`, or those of `poisson_epsilon`."""
    if sampling_rate is None and steps is None:
        return {"uses": uses, "independent": independent}
    if sampling_rate is None or steps is None:
        raise ValueError("give --sampling-rate and --steps together; for shuffled batches, give --uses")
    if uses != 1 or independent:
        raise ValueError("--uses and --independent do not go with --sampling-rate, where --steps counts uses")
    return {"sampling_rate": sampling_rate, "steps": steps}


@app.command("epsilon")
def epsilon_command(
    noise: Noise,
    delta: Delta,
    adjacency: Adjacency = "replace_one",
    uses: Uses = 1,
    independent: Independent = False,
    sampling_rate: Rate = None,
    steps: Steps = None,
    as_json: cli.JsonFlag = False,
) -> None:
    """The epsilon that a noise multiplier gives."""
    query = {"delta": delta, "adjacency": adjacency, **_repeats(uses, independent, sampling_rate, steps)}
    find: Any = accounting.epsilon if steps is None else accounting.poisson_epsilon
    _report(find(noise, **query), noise, query, as_json)


@app.command("noise")
def noise_command(
    epsilon: Annotated[float, typer.Option(help="The target epsilon.")],
    delta: Delta,
    adjacency: Adjacency = "replace_one",
    uses: Uses = 1,
    independent: Independent = False,
    sampling_rate: Rate = None,
    steps: Steps = None,
    as_json: cli.JsonFlag = False,
) -> None:
    """The noise multiplier that an epsilon needs."""
    query = {"delta": delta, "adjacency": adjacency, **_repeats(uses, independent, sampling_rate, steps)}
    find: Any = accounting.noise_multiplier if steps is None else accounting.poisson_noise_multiplier
    _report(epsilon, find(epsilon, **query), query, as_json)


def _report(epsilon: float, noise_multiplier: float, query: dict[str, Any], as_json: bool) -> None:
    if "steps" in query:
        repeats = f"{query['steps']} Poisson samples at rate {query['sampling_rate']:g}"
    else:
        kind = "independent uses" if query["independent"] else "uses"
        repeats = f"{kind}: {query['uses']}"
    cli.report(
        {"epsilon": epsilon, "noise_multiplier": noise_multiplier, "uses": 1, **query},
        f"Noise multiplier {messages.rounded_up(noise_multiplier, 9)} gives epsilon "
        f"{messages.rounded_up(epsilon, 9)} at delta {query['delta']:g} ({query['adjacency']}, {repeats}).",
        as_json=as_json,
    )


@app.command("compose")
def compose_command(
    delta: Delta,
    gaussian: Annotated[list[float] | None, typer.Option(metavar="NOISE", help="One noisy sum.")] = None,
    poisson: Annotated[list[str] | None, typer.Option(metavar="NOISE,RATE,STEPS", help="DP-SGD.")] = None,
    pure: Annotated[
        list[float] | None, typer.Option(metavar="EPSILON", help="An output with delta 0.")
    ] = None,
    adjacency: Adjacency = "replace_one",
    as_json: cli.JsonFlag = False,
) -> None:
    """The epsilon of several mechanisms together. Each option may be repeated."""
    mechanisms: list[Any] = [
        *(accounting.GaussianSums(noise_multiplier=noise) for noise in gaussian or ()),
        *map(_poisson_steps, poisson or ()),
        *(accounting.PureReleases(epsilon=epsilon) for epsilon in pure or ()),
    ]
    if not mechanisms:
        raise ValueError("give at least one of --gaussian, --poisson and --pure")
    epsilon = accounting.composed_epsilon(mechanisms, delta=delta, adjacency=adjacency)
    cli.report(
        {"epsilon": epsilon, "delta": delta, "adjacency": adjacency},
        f"Together they give epsilon {messages.rounded_up(epsilon, 9)} at delta {delta:g} ({adjacency}).",
        as_json=as_json,
    )


def _poisson_steps(text: str) -> accounting.PoissonSteps:
    try:
        noise, rate, steps = text.split(",")
        noise_multiplier, sampling_rate, count = float(noise), float(rate), int(steps)
    except ValueError:
        raise ValueError(f"--poisson takes NOISE,RATE,STEPS, such as 1.1,0.01,1000; got {text!r}") from None
    return accounting.PoissonSteps(
        noise_multiplier=noise_multiplier, sampling_rate=sampling_rate, steps=count
    )


@app.command("shuffle")
def shuffle_command(
    epsilon: Annotated[float, typer.Option(help="The epsilon of one row, at delta 0, with its labels.")],
    records: Annotated[int, typer.Option(help="How many rows are shuffled together, one for each person.")],
    delta: Delta,
    as_json: cli.JsonFlag = False,
) -> None:
    """The epsilon of a file whose rows are in a secret random order."""
    shuffled = accounting.shuffled_epsilon(epsilon, records=records, delta=delta)
    query = {"delta": delta, "row_epsilon": epsilon, "records": records, "adjacency": "replace_one"}
    cli.report(
        {"epsilon": shuffled, **query},
        f"In a secret order, rows of epsilon {messages.rounded_up(epsilon, 9)} give epsilon "
        f"{messages.rounded_up(shuffled, 9)} at delta {delta:g} (replace_one, records: {records}).",
        as_json=as_json,
    )


@app.command("plot")
def plot_command(
    noise: Noise,
    delta: Delta,
    out: Annotated[Path, typer.Option(help="A new PNG, PDF or SVG file.")],
    against: Annotated[str, typer.Option(help="steps (up to --steps or --uses) or noise.")] = "steps",
    adjacency: Adjacency = "replace_one",
    uses: Uses = 1,
    independent: Independent = False,
    sampling_rate: Rate = None,
    steps: Steps = None,
    as_json: cli.JsonFlag = False,
) -> None:
    """Plot epsilon against steps or noise."""
    kind: Any = accounting.GaussianSums if steps is None else accounting.PoissonSteps
    mechanism = kind(noise_multiplier=noise, **_repeats(uses, independent, sampling_rate, steps))
    points = accounting.plot_epsilon(mechanism, out, delta=delta, adjacency=adjacency, against=against)
    cli.report({"out": str(out), "points": points}, f"Wrote {out}.", as_json=as_json)


@app.command("ledger")
def ledger_command(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A file given as --ledger.")],
    record: Annotated[str | None, typer.Option("--id", help="Show one image, row or person.")] = None,
    set_budget: Annotated[float | None, typer.Option(help="Change every record's budget.")] = None,
    set_delta: Annotated[float | None, typer.Option(help="Change the budget's delta.")] = None,
    as_json: cli.JsonFlag = False,
) -> None:
    """What a ledger's records have spent. It is as sensitive as the ledger."""
    if set_budget is not None or set_delta is not None:
        if record is not None:
            raise ValueError("a budget is the same for every record; leave out --id to change it")
        accounting.set_budget(file, budget=set_budget, delta=set_delta)
    state = accounting.ledger_state(file, record=record)
    cli.report(state, summary.described(state, record), as_json=as_json)


@app.command("explain")
def explain_command(
    path: Annotated[Path, typer.Argument(metavar="PATH", help="A model's folder, or a release.")],
    as_json: cli.JsonFlag = False,
) -> None:
    """An output's guarantee as one plain page."""
    page = accounting.explain(path)
    record, _ = finding.find(path)
    cli.report({"statement": page, "privacy": record.to_dict()}, page, as_json=as_json)


def main() -> None:
    cli.run(app)
