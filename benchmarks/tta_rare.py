"""The default adapter on rare classes, rare labels and short streams of shifted Fashion-MNIST. It resumes."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any

import jax
import numpy as np
import typer
from scipy import stats

import tta_jax
from _dp_io import cli, messages

from harness import result_cache, tables
from sources import fashion_mnist, rare_fashion
from sources.rare_fashion import Collage, LongTail, Network, Screen

LENGTH, SHORT, BATCH = 3200, 448, 64
GARMENTS = {0.1: (2, 7), 0.02: (3, 8)}  # pullovers and sneakers; dresses and bags
SCREEN_NETWORKS = {"layer norm": Network(2, batch_norm=False), "batch norm": Network(1, batch_norm=True)}
LENGTHS = (128, 256, 512, 1024, 2048)
HURT = 5  # points of recall that a shift must take, for winning them back to be measured

Scores = dict[str, list[float]]  # each measure, in percent, for each class or label

app = cli.new_app(__doc__)


@dataclasses.dataclass(frozen=True)
class Model:
    name: str
    apply: Callable[..., Any]
    classes: int
    params: Any = dataclasses.field(compare=False)


def scores(logits: np.ndarray, truth: np.ndarray, *, exclusive: bool) -> Scores:
    """`truth` is bool[images, labels]."""
    logits = np.asarray(rare_fashion.margins(logits, truth.shape[1]))
    said = logits == logits.max(axis=1, keepdims=True) if exclusive else logits > 0
    positives, negatives, found = truth.sum(axis=0), (~truth).sum(axis=0), (said & truth).sum(axis=0)
    rank_sums = (stats.rankdata(logits, axis=0) * truth).sum(axis=0)
    measures = {
        "recall": found / positives,
        "balanced accuracy": (found / positives + (~said & ~truth).sum(axis=0) / negatives) / 2,
        "F1": 2 * found / (positives + said.sum(axis=0)),
        "AUC": (rank_sums - positives * (positives + 1) / 2) / positives / negatives,
    }
    return {name: (100 * values).tolist() for name, values in measures.items()}


@functools.cache
def compiled(apply: Callable[..., Any], **options: Any) -> tuple[tta_jax.Adapter, Callable[..., Any]]:
    adapter = tta_jax.default_adapter(apply, delta=1e-6, **options)
    return adapter, jax.jit(adapter.step)


@functools.cache
def predictor(apply: Callable[..., Any]) -> Callable[..., Any]:
    return jax.jit(apply)


@dataclasses.dataclass(frozen=True)
class Study:
    data: Path
    out: Path
    part: str
    epsilons: Sequence[float]

    @property
    def shifts(self) -> list[str]:
        return [*fashion_mnist.SHIFTS[self.part]]

    def small(self, name: str) -> Model:
        return Model(
            name, rare_fashion.small_model(name), 10, fashion_mnist.trained(name, self.data, self.out)
        )

    def screen(self, name: str, task: Screen) -> Model:
        network = SCREEN_NETWORKS[name]
        return Model(name, network.apply, 2, rare_fashion.trained(network, task, self.data, self.out))

    def run(
        self, model: Model, task: Any, shift: str, epsilon: float | None = None, **options: Any
    ) -> dict[str, Scores]:
        """Scores of the online predictions, and of the final model; without an epsilon, of the source.

        The adapter sees the first `records` images. The final model is scored on all of them.
        """

        def measure() -> dict[str, Scores]:
            images, truth = rare_fashion.stream(task, self.data, self.part, shift, LENGTH)
            score = functools.partial(scores, exclusive=isinstance(task, LongTail))
            params, result = model.params, {}
            if epsilon:
                settings = {"records": LENGTH, "multi_label": isinstance(task, Collage)} | options
                adapter, step = compiled(model.apply, epsilon=epsilon, classes=model.classes, **settings)
                state, online = adapter.init(params), []
                for batch in images[: settings["records"]].reshape(-1, BATCH, 28, 28, 1):
                    state, logits = step(params, state, batch)
                    online.append(logits)
                params = adapter.merge(params, state)
                if settings["records"] == LENGTH:
                    result["online"] = score(np.concatenate(online), truth)
            final = np.concatenate([predictor(model.apply)(params, part) for part in np.split(images, 25)])
            return result | {"final": score(final, truth)}

        return result_cache.remembered(
            self.out, (model.name, task, self.part, shift, epsilon, options), measure
        )

    def changes(
        self, cases: Sequence[tuple[Model, Any, str]], epsilon: float, **options: Any
    ) -> dict[tuple[str, str], np.ndarray]:
        """Points gained over the unadapted model on the same images, [cases, labels] for each measure."""
        found = collections.defaultdict(list)
        for case in messages.progress(cases, f"{cases[0][0].name}, epsilon {epsilon:g}"):
            source = self.run(*case)["final"]
            for when, measures in self.run(*case, epsilon, **options).items():
                for measure, values in measures.items():
                    found[when, measure].append(np.subtract(values, source[measure]))
        return {key: np.array(values) for key, values in found.items()}

    def recalls(self, cases: Sequence[tuple[Model, Any, str]]) -> tuple[np.ndarray, np.ndarray]:
        """The unadapted model's recalls [cases, labels] on clean images, and under each case's shift."""
        clean = [self.run(model, task, "clean")["final"]["recall"] for model, task, _ in cases]
        return np.array(clean), np.array([self.run(*case)["final"]["recall"] for case in cases])


def screens_table(study: Study) -> None:
    plain: dict[str, dict[str, Any]] = {}
    declared: dict[str, dict[str, Any]] = {}
    for name, (prevalence, garments) in itertools.product(SCREEN_NETWORKS, GARMENTS.items()):
        tasks = [Screen(garment, prevalence) for garment in garments]
        models = [(study.screen(name, task), task) for task in tasks]
        cases = [(*pair, shift) for pair in models for shift in study.shifts]
        clean, shifted = study.recalls(cases)
        hurt, shares = clean - shifted > HURT, (1 - prevalence, prevalence)
        print(f"{name}, {prevalence:.0%}: recall {clean.mean():.1f} clean, {shifted.mean():.1f} shifted")
        for epsilon in study.epsilons:
            row, gained = f"{name}, {prevalence:.0%}, eps {epsilon:g}", study.changes(cases, epsilon)
            short = study.changes(cases, epsilon, records=SHORT)["final", "recall"]
            plain[row] = {
                "recall": [gained["online", "recall"].mean()],
                "worst": [gained["online", "recall"].min()],
                "final": [gained["final", "recall"].mean()],
                "final, worst": [gained["final", "recall"].min()],
                "F1": [gained["online", "F1"].mean()],
                "short": [short.mean()],
                "short, worst": [short.min()],
            }
            gained = study.changes(cases, epsilon, class_shares=shares)
            won, taken = gained["online", "recall"][hurt], (clean - shifted)[hurt]
            on_clean = study.changes([(*pair, "clean") for pair in models], epsilon, class_shares=shares)
            declared[row] = {
                "won back": f"{won.sum() / taken.sum():.0%}",
                "streams with half": f"{np.sum(won >= taken / 2)} of {hurt.sum()}",
                **{name: [gained["online", name].mean()] for name in ("recall", "balanced accuracy", "F1")},
                "clean F1": [on_clean["online", "F1"].mean()],
            }
    tables.show("Screens without shares", plain)
    tables.show("Screens with declared shares", declared)


def labels_table(study: Study) -> None:
    network, prevalences = Network(6, batch_norm=True), tuple(rare_fashion.PREVALENCES.values())
    model = Model("labels", network.apply, 6, rare_fashion.trained(network, Collage(), study.data, study.out))
    cases, table = [(model, Collage(), shift) for shift in study.shifts], {}
    print("Recall by label, clean and shifted:", *(r.mean(axis=0).round() for r in study.recalls(cases)))
    for name, options in (("default", {}), ("shares", {"class_shares": prevalences})):
        for epsilon in study.epsilons:
            gained = study.changes(cases, epsilon, **options)
            clean = study.changes([(model, Collage(), "clean")], epsilon, **options)
            table[f"{name}, eps {epsilon:g}"] = {
                **{m: [gained["final", m].mean()] for m in ("AUC", "recall", "balanced accuracy", "F1")},
                "worst label's recall": [gained["final", "recall"].mean(axis=0).min()],
                **{f"clean {m}": [clean["final", m].mean()] for m in ("AUC", "F1")},
            }
    tables.show("Multi-label collages", table)


def tail_table(study: Study, name: str) -> None:
    model, table = study.small(name), {}
    task = LongTail(1.5)
    for row, options in (("default", {}), ("shares", {"class_shares": tuple(task.shares.tolist())})):
        for epsilon in study.epsilons:
            gained, clean = (
                study.changes([(model, task, shift) for shift in shifts], epsilon, **options)
                for shifts in (study.shifts, ["clean"])
            )
            recalls = gained["online", "recall"].mean(axis=0)
            table[f"{row}, eps {epsilon:g}"] = {
                "accuracy": [recalls @ task.shares],
                "mean recall": [recalls.mean()],
                "five rarest": [recalls[task.shares.argsort()[:5]].mean()],
                "rarest": [recalls[task.shares.argmin()]],
                "clean accuracy": [clean["online", "recall"][0] @ task.shares],
                "clean rarest": [clean["online", "recall"][0, task.shares.argmin()]],
            }
    tables.show(f"Ten classes with a long tail, small {name}", table)


def lengths_table(study: Study, name: str) -> None:
    cases = [(study.small(name), LongTail(0.0), shift) for shift in study.shifts]
    table = {
        f"eps {epsilon:g}": {
            str(records): [study.changes(cases, epsilon, records=records)["final", "recall"].mean()]
            for records in LENGTHS
        }
        for epsilon in study.epsilons
    }
    tables.show(f"Ten even classes by the stream's length, small {name}", table)


@app.command()
def main(
    table: Annotated[list[str] | None, typer.Option(help="screens, labels, tail, lengths.")] = None,
    epsilon: Annotated[list[float] | None, typer.Option(help="In place of 10, 4 and 1.")] = None,
    model: Annotated[str, typer.Option(help="vit or convnext, for the tail and the lengths.")] = "vit",
    part: Annotated[str, typer.Option(help="The images and shifts: score or tune.")] = "score",
    data: Annotated[
        Path, typer.Option(help="The folder of Fashion-MNIST's four files.")
    ] = fashion_mnist.DEBIAN_FOLDER,
    out: Annotated[Path, typer.Option(help="For models and finished runs.")] = Path("runs/tta_rare"),
) -> None:
    makers: dict[str, Callable[[Study], None]] = {
        "screens": screens_table,
        "labels": labels_table,
        "tail": lambda study: tail_table(study, model),
        "lengths": lambda study: lengths_table(study, model),
    }
    choices = (({model}, fashion_mnist.MODELS), ({part}, fashion_mnist.SHIFTS), ({*(table or ())}, makers))
    if unknown := [name for given, known in choices for name in given - {*known}]:
        raise ValueError(f"unknown choice '{min(unknown)}'; see --help")
    for name in table or makers:
        makers[name](Study(data, out, part, epsilon or (10.0, 4.0, 1.0)))


if __name__ == "__main__":
    cli.run(app)
