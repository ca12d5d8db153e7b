"""The `dp-account` command."""

from typing import Annotated, Any

import typer

import accounting
from _dp_io import terminal

app = terminal.new_app("Convert between Gaussian noise and epsilon.")

Delta = Annotated[float, typer.Option(help="Probability allowed beyond the epsilon bound.")]
Adjacency = Annotated[str, typer.Option(help="replace_one, add_remove or zero_out.")]
Uses = Annotated[int, typer.Option(help="How many times one record appears.")]
Independent = Annotated[
    bool,
    typer.Option("--independent", help="Each use is in a different sum, and the sums' noise is independent."),
]


@app.command("epsilon")
def epsilon_command(
    noise_multiplier: Annotated[float, typer.Option(help="Noise deviation on the sum, in clip norms.")],
    delta: Delta,
    adjacency: Adjacency = "replace_one",
    uses: Uses = 1,
    independent: Independent = False,
    as_json: terminal.JsonFlag = False,
) -> None:
    """The epsilon that a noise multiplier gives."""
    query: dict[str, Any] = {"delta": delta, "adjacency": adjacency, "uses": uses, "independent": independent}
    _report(accounting.epsilon(noise_multiplier, **query), noise_multiplier, query, as_json)


@app.command("noise")
def noise_command(
    epsilon: Annotated[float, typer.Option(help="The target epsilon.")],
    delta: Delta,
    adjacency: Adjacency = "replace_one",
    uses: Uses = 1,
    independent: Independent = False,
    as_json: terminal.JsonFlag = False,
) -> None:
    """The noise multiplier that an epsilon needs."""
    query: dict[str, Any] = {"delta": delta, "adjacency": adjacency, "uses": uses, "independent": independent}
    _report(epsilon, accounting.noise_multiplier(epsilon, **query), query, as_json)


def _report(epsilon: float, noise_multiplier: float, query: dict[str, Any], as_json: bool) -> None:
    terminal.report(
        {"epsilon": epsilon, "noise_multiplier": noise_multiplier, **query},
        f"Noise multiplier {terminal.rounded_up(noise_multiplier, 9)} gives epsilon "
        f"{terminal.rounded_up(epsilon, 9)} at delta {query['delta']:g} "
        f"({query['adjacency']}, {'independent ' * query['independent']}uses: {query['uses']}).",
        as_json=as_json,
    )


def main() -> None:
    terminal.run(app)
