"""One training run of the papers' protocol, and its scores. A finished run is kept on disk."""

import dataclasses
import functools
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nvdp_jax._training.fine_tuning_objectives import LinearProbe
from nvdp_jax._training.options import TrainingOptions
from nvdp_jax._training.pipeline import Trainer

from harness import nvdp_runs, paper_starts, result_cache
from sources import glue

PLAIN = "plain"  # the encoder with a linear head on its mean state, and no NVIB layer
DEV, HELD_OUT = "dev", "held out"
_DELTA = 1e-5

Result = dict[str, Any]  # as `nvdp_runs.evaluation` gives it
Scorer = Callable[[glue.Rows], Result]


def variants(task: str) -> dict[str, dict[str, Any]]:
    """The options of `train` for each model that can be compared on a task."""
    mean_norm, alpha_max = glue.TASKS[task].clipping
    paper = {"mechanism": "paper"}
    return nvdp_runs.published_variants(mean_norm, alpha_max) | {
        "mean-rule": paper | {"mean_norm": mean_norm, "skip_rules": ("std", "alpha")},
        "std-rule": paper | {"skip_rules": ("mean", "alpha")},
        "alpha-rule": paper | {"alpha_max": alpha_max, "skip_rules": ("mean", "std")},
        PLAIN: paper | {"no_privacy": True},  # so that it reads the same layers as the others
    }


class Run(NamedTuple):
    """Everything that a run's result depends on, apart from its rows. None leaves a setting to `train`."""

    encoder: str
    task: str
    variant: str
    epochs: int
    seed: int
    start: str = "ours"
    kl_weight: float | None = None
    learning_rate: float | None = None
    freeze: bool = False

    def without_idle_settings(self) -> "Run":
        """The run with defaults for what its model lacks, so that a grid trains it only once."""
        run = self._replace(start="ours") if self.variant in (PLAIN, "vib") else self
        return run._replace(kl_weight=None) if self.variant in (PLAIN, "non-private") else run


@dataclasses.dataclass(frozen=True, kw_only=True)
class Runner:
    """Trains on a task's rows and scores its development rows, and with `held_out` those set aside too."""

    source: str
    out: Path
    draws: int
    held_out: bool = False
    limit: int | None = None
    scored_limit: int | None = None

    def is_finished(self, run: Run) -> bool:
        return result_cache.holds(self.out, self._key(run))

    def results(self, run: Run) -> Mapping[str, Result]:
        """The results under `DEV`, and under `HELD_OUT` if there are such rows."""
        return result_cache.remembered(self.out, self._key(run), lambda: self._train_and_score(run))

    def _key(self, run: Run) -> object:
        return run, _split(self, run.task).name, self.draws

    def _train_and_score(self, run: Run) -> dict[str, Result]:
        split, began = _split(self, run.task), time.process_time()
        scored = {DEV: _split(dataclasses.replace(self, held_out=False), run.task).scored}
        if self.held_out:
            scored[HELD_OUT] = split.scored
        encoder = nvdp_runs.encoder(run.encoder, self.out, max_tokens=glue.TASKS[run.task].max_tokens)
        trainer = Trainer.of(split.training, encoder, _options(run))
        score = _train_plain(trainer) if run.variant == PLAIN else _train_published(trainer, run, self.draws)
        spent = {"cpu_seconds": time.process_time() - began}
        return {name: score(rows) | spent for name, rows in scored.items()}


@functools.cache
def _split(runner: Runner, task: str) -> glue.Split:
    return glue.load(
        runner.source, task, limit=runner.limit, scored_limit=runner.scored_limit, held_out=runner.held_out
    )


def _options(run: Run) -> TrainingOptions:
    settings = {
        "epochs": run.epochs,
        "insecure_seed": run.seed,
        "kl_weight": run.kl_weight,
        "learning_rate": run.learning_rate,
        "freeze": run.freeze,
        "delta": _DELTA,
        "skip_rules": (),
    }
    return TrainingOptions.from_keywords(settings | variants(run.task)[run.variant])


def _train_published(trainer: Trainer, run: Run, draws: int) -> Scorer:
    assert trainer.options.published
    model = trainer.published(trainer.examples(), trainer.options.published, paper_starts.STARTS[run.start])
    return lambda rows: nvdp_runs.evaluation(model, rows, draws, insecure_seed=run.seed)


def _train_plain(trainer: Trainer) -> Scorer:
    examples = trainer.examples()
    task = examples.task
    assert task
    tuned = trainer.tune(examples, LinearProbe(task.outputs, task.loss), default_epochs=1)
    head = tuned.params["receiver"]["params"]

    def score(rows: glue.Rows) -> Result:
        scored = Trainer.of(rows, tuned.encoder, trainer.options).examples()
        means = np.zeros((len(scored.items), tuned.encoder.width), np.float32)
        for batch in tuned.encoder.encode(scored.items, trainer.layers):
            own = np.s_[: len(batch.rows)]
            means[batch.rows] = batch.states[own].mean(axis=1, where=batch.mask[own, :, None])
        metrics = task.metrics(scored.labels, np.asarray(means @ head["kernel"] + head["bias"]))
        return {
            "metric": next(iter(metrics)),
            "metrics": metrics,
            "metrics_std": {},
            "empirical": None,
            "non_finite_steps": tuned.non_finite_steps,
        }

    return score
