"""`preview`: each mechanism's score against epsilon, before the user commits to one."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from _dp_io import checks
from nvdp_jax._columns import bare_data
from nvdp_jax._privacy import mechanisms
from nvdp_jax._privacy.mechanisms import Mechanism
from nvdp_jax._tasks import Classes, Task, class_counts, each_column
from nvdp_jax._training import certified_training, options
from nvdp_jax._training.certified_training import EncodedExamples, Trained
from nvdp_jax._training.pipeline import Trainer
from nvdp_jax.encoders._encoder import Encoder

_SCORED_SHARE, _MOST_SCORED, _LEAST_ROWS = 0.2, 5000, 10
_DRAWS = 20


class Preview(NamedTuple):
    """What `preview` found. These figures come from the raw rows, and no guarantee covers them.

    Attributes:
        metric: As in `Evaluation`.
        records: How many rows were set aside and scored.
        epsilons: In rising order.
        scores: For each mechanism, its score at each of `epsilons`, as a fraction.
        no_noise: The score of a model that adds no noise.
        guessing: The accuracy of always answering the commonest class. A score's task counts as 0.
    """

    metric: str
    records: int
    epsilons: tuple[float, ...]
    scores: dict[str, tuple[float, ...]]
    no_noise: float
    guessing: float


def preview(
    data: bare_data.Data,
    *,
    epsilons: Sequence[float],
    mechanisms: Sequence[str] | None = None,
    encoder: str | Path | Encoder | None = None,
    labels: bare_data.Labels = None,
    delta: float = 1e-5,
    text_columns: Sequence[str] | None = None,
    audio_column: str | None = None,
    vector_column: str | None = None,
    label_column: str | Sequence[str] | None = None,
    quoting: str | None = None,
    task: str | None = None,
    dim: int | None = None,
    slots: int | None = None,
    max_tokens: int | None = None,
    fine_tune: bool = False,
    epochs: int | None = None,
    learning_rate: float | None = None,
    insecure_seed: int | None = None,
) -> Preview:
    """Trains on four fifths of the rows and scores the rest, from one pass of the encoder. Not private.

    Args:
        data: As in `train`, as are the options that are not listed here.
        epsilons: The release epsilons to try.
        mechanisms: By default "cap", "gaussian", "nvib" and, for classes, "response".
    """
    keywords = locals()
    if isinstance(epsilons, int | float):
        raise ValueError(f"epsilons must be a list, such as [{epsilons}]")
    chosen = tuple(sorted({checks.positive("--epsilon", epsilon) for epsilon in epsilons}))
    if not chosen:
        raise ValueError("give --epsilon at least once")
    checked = options.TrainingOptions.from_keywords(keywords | {"mechanism": "cap", "no_privacy": True})
    trainer = Trainer.of(data, encoder, checked)
    usable = trainer.examples()
    assert usable.task
    if (rows := len(usable.items)) < _LEAST_ROWS:
        raise ValueError(f"a preview needs at least {_LEAST_ROWS} usable rows, got {rows}")
    grid = _grid(checked.noise, usable.task, mechanisms, chosen)

    random = np.random.default_rng(insecure_seed)
    rest, scored = usable.split(min(round(_SCORED_SHARE * rows), _MOST_SCORED), random)
    columns = each_column(usable.task, usable.only(scored).labels)
    if any({*column} <= {None} for _, column in columns):
        raise ValueError("too few rows have labels to set some aside for a preview")
    training, held_out = usable.only(rest).split(
        certified_training.held_out_count(usable.task, len(rest)), random
    )
    _, encoded = trainer.encoded(usable, rest[training], rest[held_out])
    metric, no_noise = _score(encoded, encoded.train(checked.noise.calibrate(usable.task)), scored)
    guesses = [
        task.one_hot(column).sum(axis=0).max() / sum(label is not None for label in column)
        if isinstance(task, Classes)
        else 0.0
        for task, column in columns
    ]
    scores = {name: _scores(encoded, row, scored) for name, row in grid.items()}
    return Preview(metric, len(scored), chosen, scores, no_noise, float(np.mean(guesses)))


def _grid(
    noise: options.MechanismOptions, task: Task, names: Sequence[str] | None, epsilons: Sequence[float]
) -> dict[str, list[Mechanism]]:
    """Every mechanism to try, so that one that cannot be is refused before the slow work."""
    if not names:
        takes_response = (
            class_counts(task) and noise.slots in (None, 1) and (noise.dim or np.inf) >= task.outputs
        )
        names = [name for name in mechanisms.NAMES if takes_response or name != mechanisms.RESPONSE]
    if isinstance(names, str) or not {*names} <= {*mechanisms.NAMES}:
        raise ValueError(f"a preview's mechanisms must be among {', '.join(mechanisms.NAMES)}; got {names!r}")
    return {
        name: [
            dataclasses.replace(noise, mechanism=name, release_epsilon=epsilon, no_privacy=False).calibrate(
                task
            )
            for epsilon in epsilons
        ]
        for name in names
    }


def _scores(examples: EncodedExamples, row: Sequence[Mechanism], scored: np.ndarray) -> tuple[float, ...]:
    if row[0].name == mechanisms.RESPONSE:  # its sender is the same at every epsilon
        sender = examples.train(row[0]).sender
        models = (examples.with_response_receiver(sender.with_mechanism(mechanism)) for mechanism in row)
    else:
        models = (examples.train(mechanism) for mechanism in row)
    return tuple(_score(examples, trained, scored)[1] for trained in models)


def _score(examples: EncodedExamples, trained: Trained, rows: np.ndarray) -> tuple[str, float]:
    """The task's first metric, and its mean over draws of the noise."""
    posterior, truth, first = (
        examples.posterior(trained.sender, rows),
        examples.labels_of(rows),
        examples.insecure_seed,
    )
    found = []
    for draw in range(_DRAWS):
        seed = None if first is None else first + draw
        outputs, _ = trained.sender.outputs(posterior, trained.receiver, no_privacy=False, insecure_seed=seed)
        found.append(next(iter(examples.task.metrics(truth, outputs).items())))
    return found[0][0], float(np.mean([value for _, value in found]))
