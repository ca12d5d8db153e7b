"""The score on GLUE against the certified epsilon, for each mechanism and four baselines. It resumes."""

import collections
import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

import nvdp_jax
from _dp_io import cli
from _dp_io.tables import reading
from dp_jax._shared import HostRandom
from nvdp_jax._columns import input_columns, label_columns
from nvdp_jax._privacy.label_noise import ColumnNoise
from nvdp_jax._tasks import Classes, Several
from nvdp_jax.encoders._encoder import Encoder

from harness import choices, nvdp_runs, result_cache, tables
from sources import glue

EPSILONS = (1.0, 2.0, 4.0, 8.0, 16.0)
RAW, RESPONSE = "noise on the raw embedding", "randomised response on a local prediction"
METHODS = ("default", "cap", "gaussian", "nvib", RAW, RESPONSE)

app = cli.new_app(__doc__)


@dataclasses.dataclass(eq=False)
class Study:
    """Each method gives its score's mean and spread over noise draws, in percent."""

    split: glue.Split
    load: Callable[[], Encoder]
    tuning: dict[str, Any]

    @functools.cached_property
    def noiseless(self) -> nvdp_jax.Model:
        return nvdp_jax.train(self.split.training, encoder=self.load(), no_privacy=True, **self.tuning)

    def labels(self, rows: glue.Rows) -> list[Any]:
        model = self.noiseless
        return label_columns.read(reading.read(rows), str(model.label_column), model.receiver._task)

    def score(self, outputs: np.ndarray) -> float:
        metrics = self.noiseless.receiver._task.metrics(self.labels(self.split.scored), outputs)
        return 100 * next(iter(metrics.values()))

    def no_noise(self) -> tables.Summary:
        return tables.Summary(100 * self.noiseless.evaluate(self.split.scored, draws=1).score)

    def majority(self) -> tables.Summary:
        if not self.noiseless.receiver.labels:
            return tables.Summary(0.0)
        ((commonest, _),) = collections.Counter(self.labels(self.split.training)).most_common(1)
        return tables.Summary(100 * np.mean(np.array(self.labels(self.split.scored)) == commonest).item())

    def private(self, method: str, epsilon: float) -> tables.Summary:
        if method in (RAW, RESPONSE):
            return tables.summary((self.raw if method == RAW else self.response)(epsilon))
        mechanism = None if method == "default" else method
        settings = {"mechanism": mechanism, "release_epsilon": epsilon, **self.tuning}
        model = nvdp_jax.train(self.split.training, encoder=self.load(), **settings)
        return nvdp_runs.percent(nvdp_runs.evaluation(model, self.split.scored))

    def response(self, epsilon: float) -> list[float]:
        receiver = self.noiseless.receiver
        assert not isinstance(receiver._task, Several)
        predicted: Any = self.noiseless.classify(self.split.scored)
        noise = ColumnNoise(receiver._task, epsilon)
        answers = (noise.draw(HostRandom(), predicted) for _ in range(nvdp_runs.DRAWS))
        if isinstance(noise.task, Classes):
            return [self.score(np.eye(noise.answers)[told]) for told in answers]
        centres = np.linspace(noise.task.low, noise.task.high, 2 * noise.answers + 1)[1::2]
        return [self.score(noise.task.goals(centres[told])) for told in answers]

    def embeddings(self, rows: glue.Rows) -> np.ndarray:
        """Each row's mean state; zero for an unusable row."""
        model = self.noiseless
        items = input_columns.prepare(reading.read(rows), model._encoder, model.text_columns)
        states = input_columns.states(model._encoder, [item for item in items if item], model._layers)
        means = np.zeros((len(items), model._encoder.width), np.float32)
        means[[item is not None for item in items]] = [
            row.values.mean(axis=0, dtype=np.float32) for row in states
        ]
        return means

    def raw(self, epsilon: float) -> list[float]:
        """Gaussian noise on the mean state, centred and normalised, with the best linear head."""
        training, scored = self.embeddings(self.split.training), self.embeddings(self.split.scored)
        box, centre = (
            nvdp_jax.calibrate_bounds(epsilon, delta=1e-5, slots=1, dim=training.shape[1]),
            training.mean(axis=0),
        )
        x, mean = (
            box.mean_norm * (v - centre) / np.linalg.norm(v - centre, axis=1, keepdims=True)
            for v in (training, scored)
        )
        goals = self.noiseless.receiver._task.goals(self.labels(self.split.training))
        # Least squares over endless releases with unit noise is ridge regression on the clean vectors.
        weights = np.linalg.solve(np.cov(x.T) + np.eye(box.dim), x.T @ (goals - goals.mean(axis=0)) / len(x))
        posterior = nvdp_jax.Posterior(mean[:, None], 0 * mean[:, None])
        releases = (np.asarray(nvdp_jax.release(posterior, box).z[:, 0]) for _ in range(nvdp_runs.DRAWS))
        return [self.score((z - x.mean(axis=0)) @ weights + goals.mean(axis=0)) for z in releases]


@app.command()
def main(
    source: glue.Source,
    tasks: glue.Tasks = None,
    encoder: nvdp_runs.EncoderName = nvdp_runs.MINILM,
    method: Annotated[list[str] | None, typer.Option(help=f"{'; '.join(METHODS)}.")] = None,
    epsilon: Annotated[list[float] | None, typer.Option(help="By default 1, 2, 4, 8 and 16.")] = None,
    fine_tune: Annotated[int, typer.Option(min=0, help="Epochs of fine-tuning, for each cell.")] = 0,
    baselines: Annotated[bool, typer.Option(help="Add the noiseless model and the majority class.")] = True,
    limit: glue.Limit = None,
    held_out: glue.HeldOut = False,
    out: nvdp_runs.Out = nvdp_runs.RUNS,
) -> None:
    methods, load = (
        choices.chosen(method, METHODS),
        functools.cache(lambda: nvdp_runs.encoder(encoder, out)),
    )
    tuning = {"fine_tune": True, "epochs": fine_tune} if fine_tune else {}
    for task in tasks or glue.TASKS:
        study = Study(glue.load(source, task, limit=limit, held_out=held_out), load, tuning)

        def cell(run: Callable[..., tables.Summary], *arguments: Any, study: Study = study) -> tables.Summary:
            key = (encoder, study.split.name, tuning, run.__name__, arguments)
            return tables.Summary(*result_cache.remembered(out, key, functools.partial(run, *arguments)))

        table = {
            name: {f"eps {value:g}": cell(study.private, name, value) for value in epsilon or EPSILONS}
            for name in methods
        }
        title, floor = f"{task}, {Path(encoder).name}{', fine-tuned' * bool(fine_tune)}", 0.0
        plot = out / f"certified-{title.replace(', ', '-')}.png"
        if baselines:
            floor = cell(study.majority).mean
            title += f" (no noise: {cell(study.no_noise).mean:.1f}; majority class: {floor:.1f})"
        tables.publish(title, table, plot, unit="accuracy or Pearson, %", baseline=floor)


if __name__ == "__main__":
    cli.run(app)
