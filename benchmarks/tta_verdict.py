"""How often the private verdict is right, what it costs an adaptation, and its audit. It resumes."""

import functools
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import jax
import numpy as np
import typer

import accounting
import dp_jax
from _dp_io import cli, messages
from tta_jax._default import factory
from tta_jax._verdict import budget, noisy_sum, statistics

from harness import choices, tables, verdict_pairs, verdict_photos
from harness.result_cache import remembered
from harness.verdict_pairs import DELTA
from sources import changed_models, fashion_mnist, imagenet
from sources.changed_models import BATCH, CLASSES, LENGTH, Stream

Data = Annotated[Path, typer.Option(help="The folder of Fashion-MNIST's four files.")]
Out = Annotated[Path, typer.Option(help="For models and finished runs.")]
Models = Annotated[list[str] | None, typer.Option(help="vit or convnext; or both.")]
OUT = Path("runs/tta_verdict")
# An outcome, and the true gains in points among which it is counted.
RATES: dict[str, tuple[str, Callable[[float], bool]]] = {
    "better, of losses over 2": ("better", lambda gain: gain < -2),
    "worse, of losses over 5": ("worse", lambda gain: gain < -5),
    "better, of gains over 5": ("better", lambda gain: gain > 5),
    "worse, of gains over 2": ("worse", lambda gain: gain > 2),
}

app = cli.new_app(__doc__)


def rates(rows: list[dict[str, Any]]) -> dict[str, str]:
    cells = {}
    for name, (outcome, counted) in RATES.items():
        if found := [row for row in rows if counted(row["gain"])]:
            pairs = len({(row["stream"], row["change"]) for row in found})
            cells[name] = f"{np.mean([np.equal(row['outcomes'], outcome) for row in found]):.1%} of {pairs}"
    return cells


@app.command()
def pairs(
    part: Annotated[str, typer.Option(help="score, or tune for the design's own streams.")] = "score",
    model: Models = None,
    data: Data = fashion_mnist.DEBIAN_FOLDER,
    out: Out = OUT,
) -> None:
    """Verdicts at epsilon 4 on pairs of small models, against the true change in accuracy."""
    choices.chosen([part], [*fashion_mnist.SHIFTS])
    models = choices.chosen(model, [*fashion_mnist.MODELS])
    study, rows = functools.cache(lambda name: verdict_pairs.Pairs(name, data, out)), []
    for stream in messages.progress(
        [s for s in changed_models.streams(part) if s.model in models], "Judging"
    ):
        judged = remembered(out, stream, functools.partial(study(stream.model).judged, stream))
        rows += [row | {"stream": stream} for row in judged]

    def where(**wanted: Any) -> list[dict[str, Any]]:
        return [row for row in rows if wanted.items() <= row.items()]

    shares = {"declared": {"declared": True}, "not declared": {"declared": False}, "both": {}}
    for head in dict.fromkeys(row["head"] for row in rows):
        table = {
            f"{command}, {name}": rates(where(head=head, command=command, **wanted))
            for command, (name, wanted) in itertools.product(verdict_pairs.BUDGETS, shares.items())
        }
        tables.show(f"{head}: {len(where(head=head, command='compare', declared=True))} pairs", table)
    hardest = {"head": "ten classes", "command": "compare", "declared": False}
    for column in ("mix", "change"):
        values = dict.fromkeys(row[column] for row in rows)
        table = {value: rates(where(**hardest, **{column: value})) for value in values}
        tables.show(f"Ten classes, compare, not declared, by {column}", table)
    # In the other heads the logits are pooled after they are scaled, which does change predictions.
    rescaled = [x for row in where(change="over-confident", head="ten classes") for x in row["outcomes"]]
    print(f"\nOver-confident models: {rescaled.count('unclear')} of {len(rescaled)} verdicts are unclear")


def final_accuracies(model: str, noise: float, seeds: int, data: Path, out: Path) -> list[float]:
    """The default's, on each scored shift and seed. A seed fixes the images and the standard noise."""
    retrainer = changed_models.Retrainer(model, data, out)
    adapter = factory.build(
        retrainer.apply,
        noise_multiplier=noise,
        records=LENGTH,
        classes=CLASSES,
        balanced=False,
        multi_label=False,
        trainable=None,
        microbatch_size=None,
        insecure_seed=0,
    )
    step, apply, found = jax.jit(adapter.step), jax.jit(retrainer.apply), []
    for seed, shift in enumerate([*fashion_mnist.SHIFTS["score"]] * seeds):
        images, labels = Stream(model, "score", shift, "even", seed).images(data)
        state, batches = adapter.init(retrainer.params), np.split(images, LENGTH // BATCH)
        key = np.random.default_rng(seed).integers(2**32, size=8, dtype=np.uint32)
        state = state.replace(mechanism=state.mechanism.replace(secret_noise_key=jax.device_put(key)))
        for batch in batches:
            state, _ = step(retrainer.params, state, batch)
        params = adapter.merge(retrainer.params, state)
        logits = np.concatenate([apply(params, batch) for batch in batches])
        found.append(100 * float(np.mean(logits.argmax(axis=1) == labels)))
    return found


@app.command()
def cost(
    seeds: Annotated[int, typer.Option(min=1, help="Runs on each shift.")] = 3,
    model: Models = None,
    data: Data = fashion_mnist.DEBIAN_FOLDER,
    out: Out = OUT,
) -> None:
    """The points of accuracy that the default loses by leaving the verdict its share of the budget."""
    models = choices.chosen(model, [*fashion_mnist.MODELS])
    table: dict[str, dict[str, str]] = {}
    for name, epsilon in messages.progress(list(itertools.product(models, (4.0, 1.0))), "Adapting"):
        whole = accounting.noise_multiplier(epsilon, delta=DELTA)
        runs = [(name, noise, seeds) for noise in (whole, whole / (1 - budget.SHARE) ** 0.5)]
        lost = np.subtract(
            *(remembered(out, r, functools.partial(final_accuracies, *r, data, out)) for r in runs)
        )
        error = lost.std(ddof=1) / len(lost) ** 0.5
        table.setdefault(name, {})[f"eps {epsilon:g}"] = f"{lost.mean():.2f} ± {error:.2f}"
    tables.show("Points lost, with the standard error", table)


def audited(first: np.ndarray, second: np.ndarray, noise: float, trials: int) -> str:
    """The epsilon proved by telling the verdict's sum with one of two vectors from that with the other."""
    gaussian = noisy_sum.mechanism(noise, None)
    totals = [noisy_sum.clipped_total([vector], len(vector)) for vector in (first, second)]

    def step(_: Any, state: Any, batch: jax.Array, mask: jax.Array) -> tuple[jax.Array, Any]:
        return noisy_sum.noised(batch[0], gaussian), state

    start = np.zeros_like(totals[0])
    found = dp_jax.audit_record(
        lambda _: {}, step, start, totals[0][None, None], totals[1], delta=DELTA, trials=trials
    )
    return f"{found.epsilon:.2f}"


@app.command()
def audit(trials: Annotated[int, typer.Option(min=400, help="For each cell.")] = 1_000_000) -> None:
    """Lower bounds on the epsilon of the verdict's sum."""
    layout, one_hot = statistics.Layout(3, multi_label=False), np.eye(3, dtype=bool)
    # Both models are steady on one class in the first record, and unsteady on two others in the second.
    steady = layout.vector([(one_hot[[0, 0]], one_hot[[0, 0]])])
    unsteady = layout.vector([(one_hot[[1, 0]], one_hot[[2, 0]])])
    cases = {
        "the two most distant records": (steady, unsteady, 1.0),
        "opposite vectors, far over the clip norm": (1e3 * steady, -1e3 * steady, 1.0),
        "the same, with half the noise (a planted fault)": (1e3 * steady, -1e3 * steady, 0.5),
    }
    noises = {
        f"claim {epsilon:g}": accounting.noise_multiplier(epsilon, delta=DELTA) for epsilon in (1.0, 4.0)
    }
    table = {
        name: {claim: audited(first, second, scale * noise, trials) for claim, noise in noises.items()}
        for name, (first, second, scale) in messages.progress(cases.items(), "Auditing")
    }
    tables.show("Epsilon proved, with 99.9% confidence", table)


@app.command()
def photos(
    root: Annotated[Path, typer.Argument(help="A folder of wnid folders.")],
    model: Annotated[str, typer.Option(help="A 1,000-class checkpoint.")],
    shift: Annotated[str, typer.Option(help="One of ImageNet-C's corruptions, or clean.")] = "gaussian_noise",
    severity: Annotated[int, typer.Option(min=1, max=5, help="Of the corruption.")] = 5,
    limit: Annotated[int, typer.Option(min=1, help="How many photos.")] = 1024,
    change: Annotated[list[str] | None, typer.Option(help=f"{', '.join(verdict_photos.CHANGES)}.")] = None,
    out: Out = OUT,
) -> None:
    """The verdicts that `adapt` would give at epsilon 4, on changed versions of a real model."""
    changes = choices.chosen(change, verdict_photos.CHANGES)
    choices.chosen([shift], [*imagenet.CORRUPTIONS, imagenet.CLEAN])
    folder = verdict_photos.corrupted(root, shift, severity, limit, out)
    study, table = verdict_photos.Photos(folder, model), {}
    for name in changes:
        found = remembered(out, (folder.name, model, name), functools.partial(study.judged, name))
        figures = {key: f"{100 * x:.1f}" for key, x in found["verdict"].items() if isinstance(x, float)}
        table[name] = {"true gain": f"{found['gain']:.1f}", "outcome": found["verdict"]["outcome"], **figures}
    tables.show(f"{model}, {folder.name}, in points", table)


if __name__ == "__main__":
    cli.run(app)
