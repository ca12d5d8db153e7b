"""Lower bounds on the epsilon of each kind of release, from telling two inputs apart. It needs no data."""

import dataclasses
import logging
from collections.abc import Callable
from typing import Annotated, Any

import jax
import numpy as np
import typer

import nvdp_jax
from _dp_io import cli
from dp_jax._audit import distinguisher
from nvdp_jax._model import shuffling

from harness import tables

CONFIDENCE = 0.999
EPSILON, LABEL_EPSILON = 2.0, 1.0
FILE_ROWS = 200

Observe = Callable[[int, int], np.ndarray]  # from a world, 0 or 1, and a number of runs to [runs, values]

app = cli.new_app(__doc__)


def proved(observe: Observe, trials: int, delta: float = 0.0) -> float:
    """A fifth of the trials train the attacker. A fair coin picks the world of each of the others."""
    attacker = distinguisher.Distinguisher.fit(*(observe(world, trials // 10)[:, None] for world in (0, 1)))
    runs = trials - trials // 5
    first = int(np.random.default_rng().binomial(runs, 0.5))
    alarms = [
        attacker.alarms(observe(world, size)[:, None]) for world, size in enumerate((first, runs - first))
    ]
    return distinguisher.lower_bound(alarms[0], alarms[1], runs, delta=delta, confidence=CONFIDENCE)


def two_clusters() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Training vectors, their labels, and two opposite vectors that differ in every label."""
    labels = np.arange(80) % 2
    vectors = np.random.default_rng(0).normal(size=(80, 8)) + 6 * (labels[:, None] - 0.5)
    return vectors, labels, np.outer([-3, 3], np.ones(8))


def of_rows(model: nvdp_jax.Model, pair: np.ndarray, trials: int, **options: Any) -> tuple[float, float]:
    """The claimed and the proved epsilon of one row."""

    def release(world: int, runs: int) -> nvdp_jax.Release:
        labels: Any = {"labels": np.full(runs, world), "classes": ["0", "1"]} if options else {}
        return model.release(np.tile(pair[world], (runs, 1)), **labels, **options)

    def observe(world: int, runs: int) -> np.ndarray:
        found = release(world, runs)
        return np.column_stack([found.sample.z[:, 0], *([] if found.labels is None else [found.labels])])

    return release(0, 1).privacy.epsilon, proved(observe, trials)


def of_file(model: nvdp_jax.Model, pair: np.ndarray, trials: int, *, shuffle: bool) -> tuple[float, float]:
    """The same for a shuffled file, whose first row is in question. The attacker knows all the others."""
    claim = model.release(np.tile(pair[0], (FILE_ROWS, 1)), shuffle=True, shuffle_delta=1e-3).privacy.shuffled
    assert claim

    def observe(world: int, runs: int) -> np.ndarray:
        # One release is cut into many files, since its rows are drawn independently.
        many = model.release(pair[np.tile(np.arange(FILE_ROWS) == 0, runs) * world])
        seen = []
        files: Any = np.split(np.asarray(many.sample.z), runs)
        for z in files:
            file = dataclasses.replace(many, sample=nvdp_jax.Sample(z))
            answers = jax.device_get(
                (shuffling.shuffled(file, insecure_seed=None) if shuffle else file).sample.z
            )
            seen.append([answers[0, 0, 0], answers[:, 0, 0].sum()])
        return np.array(seen)

    return claim.epsilon, proved(observe, trials, claim.delta)


@app.command()
def main(
    trials: Annotated[int, typer.Option(min=20_000, help="For each row; a 25th for a file.")] = 200_000,
) -> None:
    logging.getLogger("dp_jax").setLevel(logging.ERROR)  # every row is a copy
    vectors, labels, pair = two_clusters()
    both = {"first": labels, "second": 1 - labels}
    response = nvdp_jax.train(vectors, labels=labels, release_epsilon=EPSILON)
    projection = nvdp_jax.train(vectors, task_agnostic=True, release_epsilon=EPSILON)
    found = {
        "randomised response": of_rows(response, pair, trials),
        "two tasks, response": of_rows(
            nvdp_jax.train(vectors, labels=both, release_epsilon=EPSILON), pair, trials
        ),
        "two tasks, the cap": of_rows(
            nvdp_jax.train(vectors, labels=both, release_epsilon=EPSILON, mechanism="cap"), pair, trials
        ),
        "the projection": of_rows(projection, pair, trials),
        "the projection with labels": of_rows(projection, pair, trials, label_epsilon=LABEL_EPSILON),
        "a NaN against a vector": of_rows(response, pair * np.array([[np.nan], [1]]), trials),
        f"a shuffled file of {FILE_ROWS} rows": of_file(response, pair, trials // 25, shuffle=True),
        "fault: the same, left in order": of_file(response, pair, trials // 25, shuffle=False),
    }
    table = {
        name: {"claimed": f"{claim:.2f}", "proved": f"{bound:.2f}"} for name, (claim, bound) in found.items()
    }
    tables.show(f"Epsilon, at {CONFIDENCE:.1%} confidence", table)


if __name__ == "__main__":
    cli.run(app)
