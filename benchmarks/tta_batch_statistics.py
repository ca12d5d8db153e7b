"""What a network with batch normalisation gains without privacy, on the streams of `tta_imagenet.py`.

Both baselines normalise each batch by its own statistics. That mixes its examples, which dp-jax never does,
so they run in PyTorch. Tent (arXiv 2006.10726) also takes entropy steps. It resumes.
"""

import functools
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

import tta_jax
from _dp_io import cli, extras

from harness import choices, result_cache, tables
from harness.tta_runs import Segment, percent, shuffled_segment
from sources import imagenet

PUBLISHED_RATE = 0.00025

app = cli.new_app(__doc__)


def correct_predictions(model: str, segment: Segment, rate: float) -> list[bool]:
    """Whether each online prediction is right. With a rate of 0, only the statistics adapt."""
    torch, transformers = (
        extras.load(name, extra="peers", needed_for="these baselines") for name in ("torch", "transformers")
    )
    network = transformers.AutoModelForImageClassification.from_pretrained(model).eval().requires_grad_(False)
    network.to(memory_format=torch.channels_last)
    norms = torch.nn.ModuleList(part for part in network.modules() if isinstance(part, torch.nn.BatchNorm2d))
    if not norms:
        raise ValueError(f"{model} has no batch normalisation")
    optimizer = torch.optim.SGD(norms.train().requires_grad_(rate > 0).parameters(), rate, momentum=0.9)
    correct = []
    for images, labels in segment.batches():
        logits = network(torch.from_numpy(images).permute(0, 3, 1, 2)).logits
        correct += (logits.argmax(1).numpy() == labels).tolist()
        if rate:
            optimizer.zero_grad()
            torch.distributions.Categorical(logits=logits).entropy().mean().backward()
            optimizer.step()
    return correct


@app.command()
def main(
    root: Annotated[Path, typer.Argument(help="A folder of wnid folders, to be corrupted.")],
    shift: Annotated[list[str], typer.Option(help="A corruption, or clean.")],
    model: Annotated[str, typer.Option(help="A transformers checkpoint.")] = "microsoft/resnet-50",
    severity: Annotated[int, typer.Option(min=1, max=5, help="Of the corruptions.")] = imagenet.SEVERITY,
    rate: Annotated[
        list[float] | None, typer.Option(min=0, help="Tent's, or 0 for the statistics alone.")
    ] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Images for each shift.")] = None,
    out: Annotated[Path, typer.Option(help="For finished runs and the plot.")] = Path("runs/tta_imagenet"),
) -> None:
    choices.chosen(shift, [*imagenet.CORRUPTIONS, imagenet.CLEAN])
    preprocess = tta_jax.load_classifier(model).preprocess
    table: dict[str, dict[str, list[float]]] = {name: {} for name in shift}
    for name, row in table.items():
        segment = shuffled_segment(name, imagenet.generated(root, name, severity), preprocess, 0, limit)
        for value in rate or [0, PUBLISHED_RATE]:
            key = (str(root.resolve()), model, name, severity, limit, float(value))
            run = functools.partial(correct_predictions, model, segment, value)
            correct = np.array(result_cache.remembered(out, key, run))
            row[f"Tent at {value:g}" if value else "batch statistics"] = [
                percent([correct], second_half=True)
            ]
    plot = out / "batch-statistics.png"
    tables.publish("Each shift, episodic, second half", table, plot, unit="online accuracy, %", baseline=0)


if __name__ == "__main__":
    cli.run(app)
