"""What a receiver gets from a release: a label, a count, or a model of its own. It resumes."""

import functools
import math
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
import typer

import nvdp_jax
from _dp_io import cli, messages
from _dp_io.tables import reading

from harness import nvdp_runs, result_cache, tables
from sources import fashion_mnist, glue

EPSILONS = (1.0, 2.0, 4.0, 8.0)
PUBLIC_ROWS = 2000
SPLITS = ((2.0, 2.0), (3.0, 1.0), (5.0, 3.0), (6.0, 2.0))  # of epsilon, between the vector and the label

Fashion = Annotated[Path, typer.Option(help="The folder of Fashion-MNIST's four files.")]

app = cli.new_app(__doc__)


class Pixels(NamedTuple):
    vectors: np.ndarray
    labels: np.ndarray

    @classmethod
    def load(cls, folder: Path, part: str) -> "Pixels":
        images, labels = fashion_mnist.load(folder, part)
        return cls(images.reshape(len(images), -1).astype(np.float32), labels)

    def uneven(self, count: int, shares: np.ndarray, random: np.random.Generator) -> "Pixels":
        """A sample from a population that has these shares."""
        chances = (shares / np.bincount(self.labels))[self.labels]
        rows = random.choice(len(self.labels), count, p=chances / chances.sum())
        return Pixels(self.vectors[rows], self.labels[rows])

    @property
    def table(self) -> dict[str, np.ndarray]:
        return {"vector": self.vectors, "label": self.labels}


def against_response(training: Any, scored: Any, epsilon: float, **options: Any) -> dict[str, Any]:
    """The default's accuracy, and the expected one of plain randomised response on its own classifier."""
    model = nvdp_jax.train(training, release_epsilon=epsilon, **options)
    found = {"mechanism": model.privacy.mechanism["name"], "default": model.evaluate(scored, draws=200).score}
    if found["mechanism"] != "response":
        model = nvdp_jax.train(training, release_epsilon=epsilon, mechanism="response", **options)
    answers = np.asarray(model.release(scored, no_privacy=True).sample.z)[:, 0].argmax(axis=1)
    true, classes = reading.read(scored).cells("label", option=""), model.receiver.labels
    clean = float(np.mean(np.array(classes)[answers] == np.array(true)))
    kept = math.exp(epsilon) / (math.exp(epsilon) + len(classes) - 1)
    return found | {
        "no noise": clean,
        "response": kept * clean + (1 - kept) * (1 - clean) / (len(classes) - 1),
    }


@app.command()
def label(
    source: glue.Source,
    encoder: nvdp_runs.EncoderName = nvdp_runs.MINILM,
    fashion: Fashion = fashion_mnist.DEBIAN_FOLDER,
    held_out: glue.HeldOut = False,
    out: nvdp_runs.Out = nvdp_runs.RUNS,
) -> None:
    """The default against randomised response on the same classifier."""
    split, random = glue.load(source, "SST-2", held_out=held_out), np.random.default_rng(0)
    train, test = Pixels.load(fashion, "train"), Pixels.load(fashion, "tune" if held_out else "official test")
    shares = np.arange(1, 11) ** -2.0
    jobs: dict[str, tuple[Any, Any, dict[str, Any]]] = {
        "SST-2": (split.training, split.scored, {"encoder": nvdp_runs.encoder(encoder, out)}),
        "Fashion-MNIST": (train.table, test.table, {}),
        "Fashion-MNIST, uneven": (
            train.uneven(4000, shares, random).table,
            test.uneven(4000, shares, random).table,
            {},
        ),
    }
    for name, (training, scored, options) in jobs.items():
        table: dict[str, dict[str, str]] = {}
        for epsilon in EPSILONS:
            run = functools.partial(against_response, training, scored, epsilon, **options)
            for row, value in result_cache.remembered(
                out, ("label", name, encoder, held_out, epsilon), run
            ).items():
                table.setdefault(row, {})[f"eps {epsilon:g}"] = (
                    value if row == "mechanism" else f"{100 * value:.1f}"
                )
        tables.show(f"{name}: accuracy, %", table)


@app.command()
def model(
    source: glue.Source,
    encoder: nvdp_runs.EncoderName = nvdp_runs.MINILM,
    draws: Annotated[int, typer.Option(min=2, help="Releases for each cell.")] = 30,
    held_out: glue.HeldOut = False,
    out: nvdp_runs.Out = nvdp_runs.RUNS,
) -> None:
    """A head that is learned from released rows with randomised labels, and scored on clean rows."""
    split, loaded = glue.load(source, "SST-2", held_out=held_out), nvdp_runs.encoder(encoder, out)
    public, private = split.training[:PUBLIC_ROWS], split.training[PUBLIC_ROWS:]

    def accuracies(vector_epsilon: float, label_epsilon: float) -> list[float]:
        owner = nvdp_jax.train(public, encoder=loaded, task_agnostic=True, release_epsilon=vector_epsilon)
        releases = (
            owner.release(private, label_epsilon=label_epsilon, classes=["0", "1"]) for _ in range(draws)
        )
        heads = (nvdp_jax.fit(release, clean_inputs=True) for release in releases)
        return [100 * owner.evaluate(split.scored, receiver=head).score for head in heads]

    table = {
        f"{sum(both):g} = {both[0]:g} + {both[1]:g}": {
            "accuracy, %": result_cache.remembered(
                out, ("model", encoder, split.name, draws, both), functools.partial(accuracies, *both)
            )
        }
        for both in SPLITS
    }
    tables.show(f"{len(private)} released rows, by the epsilon of the vector and of the label", table)


def coverage(
    train: Pixels, test: Pixels, shares: np.ndarray, rows: int, draws: int, models: int, **options: Any
) -> list[float]:
    """In percent: intervals that hold the truth, in all and for the worst class; then their mean width."""
    held, widths, random = [], [], np.random.default_rng(0)
    labels = {"label_epsilon": options.pop("label_epsilon")} if "label_epsilon" in options else {}
    for _ in messages.progress(range(models), "Counting"):
        own = random.choice(len(train.labels), 4000, replace=False)
        owner = nvdp_jax.train(train.vectors[own], labels=train.labels[own], **options)
        for _ in range(draws // models):
            sample = test.uneven(rows, shares, random)
            found = nvdp_jax.count(owner.release(sample.table, **labels), owner.receiver)
            _, low, high = np.transpose([found[str(label)] for label in range(len(shares))])
            true = np.bincount(sample.labels, minlength=len(shares)) / rows
            held.append((low <= true) & (true <= high))
            widths.append(high - low)
    return [100 * float(x) for x in (np.mean(held), np.mean(held, axis=0).min(), np.mean(widths))]


@app.command()
def count(
    draws: Annotated[int, typer.Option(min=1, help="Releases for each row of the table.")] = 500,
    models: Annotated[int, typer.Option(min=1, help="The trained models that share the draws.")] = 20,
    rows: Annotated[int, typer.Option(min=1, help="In each release.")] = 2000,
    fashion: Fashion = fashion_mnist.DEBIAN_FOLDER,
    out: nvdp_runs.Out = nvdp_runs.RUNS,
) -> None:
    """How often the intervals hold a release's true shares, when the model was trained on even classes."""
    train, test = Pixels.load(fashion, "train"), Pixels.load(fashion, "score")
    shares = 1 / np.arange(1, 11)
    cases: dict[str, dict[str, Any]] = {
        "the default, eps 1": {"release_epsilon": 1},
        "the default, eps 8": {"release_epsilon": 8},
        "the cap, eps 8": {"release_epsilon": 8, "mechanism": "cap"},
        "randomised labels, eps 2": {"release_epsilon": 1, "label_epsilon": 2},
    }
    table = {}
    for name, options in cases.items():
        run = functools.partial(coverage, train, test, shares, rows, draws, models, **options)
        found = result_cache.remembered(out, ("count", name, rows, draws, models), run)
        table[name] = {
            key: [value] for key, value in zip(("held", "worst class", "width"), found, strict=True)
        }
    tables.show(f"95% intervals over {draws} releases of {rows} rows, %", table)


if __name__ == "__main__":
    cli.run(app)
