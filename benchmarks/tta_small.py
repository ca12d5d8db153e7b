"""Every adaptation method, and the default, on small models and shifted Fashion-MNIST. It resumes."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

import accounting
import tta_jax
from _dp_io import cli, messages
from tta_jax._commands.method_names import METHODS

from harness import tables
from harness.tta_runs import ABLATIONS, ADDITIONS, BATCH, Runner, Segment, Setting, percent
from sources import fashion_mnist

LENGTH = 3200
SEEDS = (0, 1, 2)
REFERENCE_IMAGES = 512
RECORDS = (250, 1000, 3200, 12_500, 50_000)
RECORDS_SHIFTS = ("gaussian noise", "defocus blur")
TUNING_SHIFTS = ("speckle", "motion blur", "stripes", "translation")
THREE_CLASSES = ((0, 2, 6), (3, 4, 5), (1, 8, 9))  # one for each seed: alike, mixed and unlike garments
FORMS = {"original": Setting("", "original"), "clip-only": Setting("", "clip-only")} | {
    f"eps {epsilon}": Setting("", "private", float(epsilon)) for epsilon in (20, 15, 10, 5, 1)
}

app = cli.new_app(__doc__)


class Study:
    def __init__(self, model: str, data: Path, out: Path) -> None:
        self.model, self.data, self.out = model, data, out
        params = fashion_mnist.trained(model, data, out)

        def apply(params: Any, images: Any) -> Any:
            return fashion_mnist.MODELS[model].apply({"params": params}, images)

        @functools.cache
        def fisher() -> Any:
            public = fashion_mnist.as_input(fashion_mnist.load(data, "train")[0][:2048])
            return tta_jax.fisher_information(apply, params, public.reshape(-1, BATCH, 28, 28, 1))

        self.runner = Runner(
            apply,
            params,
            10,
            out / model,
            lambda setting: fisher() if setting.method == "eata" else None,
            reference=lambda: fashion_mnist.as_input(fashion_mnist.load(data, "train")[0][:REFERENCE_IMAGES]),
        )

    def segment(
        self, part: str, shift: str, seed: int, *, size: int = LENGTH, prior: Sequence[float] | None = None
    ) -> Segment:
        """Images under one shift. No two scored shifts share images. `prior` draws uneven classes."""

        def batches() -> Any:
            images, labels = fashion_mnist.load(self.data, part)
            names, rng = [*fashion_mnist.SHIFTS[part], "clean"], np.random.default_rng(seed)
            rows = np.resize(np.roll(rng.permutation(len(labels)), LENGTH * names.index(shift)), size)
            if prior is not None:
                chances = np.asarray(prior, float)[labels]
                rows = rng.permutation(
                    rng.choice(len(labels), size, replace=False, p=chances / chances.sum())
                )
            shifted = fashion_mnist.as_input(
                images[rows] if shift == "clean" else fashion_mnist.SHIFTS[part][shift](images[rows], rng)
            )
            return ((shifted[i : i + BATCH], labels[rows[i : i + BATCH]]) for i in range(0, size, BATCH))

        return Segment(f"{part}/{shift}/{seed}/{prior}", size, batches)

    def shifts(self, seed: int) -> list[Segment]:
        return [self.segment("score", shift, seed) for shift in fashion_mnist.SHIFTS["score"]]

    def three_classes(self, seed: int) -> Segment:
        return self.segment(
            "score", "clean", seed, prior=[float(c in THREE_CLASSES[seed]) for c in range(10)]
        )

    def gain(
        self, setting: Setting, stream: Sequence[Segment], *, episodic: bool = True, last: int = 0
    ) -> float:
        """Points of online accuracy over the unadapted model, on the same images; from segment `last` on."""
        runs = (self.runner.run(s, stream, episodic=episodic)[last:] for s in (setting, Setting("unadapted")))
        return percent(next(runs)) - percent(next(runs))

    def tuned(self, setting: Setting, episodic: bool) -> Setting:
        """The setting at the best rate on the tuning shifts, found by climbing in factors of 3."""
        if setting.form == "private" and setting.epsilon not in (1, 10):  # keep rate * noise as at epsilon 10
            rate = self.tuned(dataclasses.replace(setting, epsilon=10.0), episodic).rate
            noise = [accounting.noise_multiplier(epsilon, delta=1e-6) for epsilon in (10, setting.epsilon)]
            return dataclasses.replace(setting, rate=rate * noise[0] / noise[1])
        stream = [self.segment("tune", shift, 0) for shift in TUNING_SHIFTS]
        clipped = setting.form in ("clip-only", "private", "batch clipping", *ADDITIONS)
        start = (0.1 if clipped else 0.003) / (1 if episodic else 3) / (3 if setting.epsilon == 1 else 1)

        if setting.method == "recentring":
            start = 3.0

        def at(power: int) -> Setting:
            return dataclasses.replace(setting, rate=start * 3.0**power)

        def score(power: int) -> float:
            return percent(self.runner.run(at(power), stream, episodic=episodic))

        direction = 1 if score(1) > score(0) else -1
        best = max(direction, 0)
        while abs(best) < 3 and score(best + direction) > score(best):
            best += direction
        # The scored continual stream is twice as long as the tuning one.
        return dataclasses.replace(at(best), rate=at(best).rate / (1 if episodic else 2))

    def gains(self, setting: Setting, episodic: bool, seeds: Sequence[int]) -> list[float]:
        setting = self.tuned(setting, episodic)
        return [self.gain(setting, self.shifts(seed), episodic=episodic) for seed in seeds]

    def publish(self, name: str, title: str, table: tables.Table) -> None:
        plot = self.out / f"{self.model}-{name}.png"
        tables.publish(f"Small {self.model}: {title}", table, plot, unit="points over unadapted", baseline=0)


def default_table(study: Study, methods: Sequence[str]) -> None:
    table: dict[str, dict[str, list[float]]] = {}
    cases = [(method, epsilon, seed) for method in methods for epsilon in (10, 1) for seed in SEEDS]
    for method, epsilon, seed in messages.progress(cases, "The default"):
        setting, shifts = Setting(method, epsilon=float(epsilon)), study.shifts(seed)
        clean = study.segment("score", "clean", seed)
        gains = {
            name: study.gain(setting, [s])
            for name, s in zip(fashion_mnist.SHIFTS["score"], shifts, strict=True)
        }
        tail = np.random.default_rng(seed).permutation(1 / np.arange(1, 11)).tolist()
        gains |= {
            "mean of the shifts": study.gain(setting, shifts),
            "clean": study.gain(setting, [clean]),
            "three classes": study.gain(setting, [study.three_classes(seed)]),
            "long tail": study.gain(setting, [study.segment("score", "clean", seed, prior=tail)]),
            "long tail, noisy": study.gain(
                setting, [study.segment("score", "gaussian noise", seed, prior=tail)]
            ),
            "200 noisy images": study.gain(
                setting, [study.segment("score", "gaussian noise", seed, size=200)]
            ),
            "continual": study.gain(setting, [*shifts, clean], episodic=False),
            "its clean end": study.gain(setting, [*shifts, clean], episodic=False, last=len(shifts)),
        }
        for row, gain in gains.items():
            table.setdefault(row, {}).setdefault(f"{method}, eps {epsilon}", []).append(gain)
    study.publish(methods[0], "the default", table)


def records_table(study: Study) -> None:
    """A stream that is longer than the scoring images repeats some, each time shifted anew."""
    table: dict[str, dict[str, list[float]]] = {}
    for method, epsilon, size in messages.progress(
        list(itertools.product(("default", "reference"), (10, 1), RECORDS)), "Records"
    ):
        stream = [study.segment("score", shift, 0, size=size) for shift in RECORDS_SHIFTS]
        gain = study.gain(Setting(method, epsilon=float(epsilon)), stream)
        table.setdefault(f"{method}, eps {epsilon}", {})[f"{size:,}"] = [gain]
    title = f"Small {study.model}: the gain by the number of records"
    tables.show(title, table)
    tables.draw_lines(
        title, table, RECORDS, study.out / f"{study.model}-records.png", unit="points over unadapted"
    )


def methods_table(study: Study, methods: Sequence[str], episodic: bool) -> None:
    mode = "episodic" if episodic else "continual"
    table: dict[str, dict[str, list[float]]] = {method: {} for method in methods}
    for method, column in messages.progress([(m, column) for m in methods for column in FORMS], mode.title()):
        seeds = SEEDS if FORMS[column].epsilon in (1, 10) else SEEDS[:1]
        table[method][column] = study.gains(
            dataclasses.replace(FORMS[column], method=method), episodic, seeds
        )
    study.publish(mode, f"published methods, {mode}", table)


def ablation_table(study: Study) -> None:
    table = {}
    for form in messages.progress(("original", "clip-only", *ABLATIONS), "Ablation"):
        setting = Setting("tent", form, clip_norm=2.0 if form == "norm filter" else 0.1)
        table[form] = {
            mode: study.gains(setting, mode == "episodic", SEEDS[:1]) for mode in ("episodic", "continual")
        }
    study.publish("ablation", "ways to tame Tent's gradients", table)


def additions_table(study: Study) -> None:
    table = {}
    for form in messages.progress(("private", *ADDITIONS), "Additions"):
        settings = {f"eps {epsilon}": Setting("tent", form, float(epsilon)) for epsilon in (10, 1)}
        table[form] = {column: study.gains(setting, False, SEEDS[:1]) for column, setting in settings.items()}
    study.publish("additions", "additions to private Tent, continual", table)


def recentring_table(study: Study) -> None:
    streams = {
        "mean of the shifts": study.shifts,
        "clean": lambda seed: [study.segment("score", "clean", seed)],
        "three classes": lambda seed: [study.three_classes(seed)],
    }
    settings = {f"eps {e}": study.tuned(Setting("recentring", epsilon=float(e)), True) for e in (10, 1)}
    table = {
        row: {
            column: [study.gain(setting, stream(seed)) for seed in SEEDS]
            for column, setting in settings.items()
        }
        for row, stream in streams.items()
    }
    study.publish("recentring", "private re-centring, episodic", table)


@app.command()
def main(
    model: Annotated[str, typer.Option(help="vit or convnext.")] = "vit",
    table: Annotated[
        list[str] | None,
        typer.Option(
            help="default, reference, records, episodic, continual, ablation, additions, recentring."
        ),
    ] = None,
    method: Annotated[list[str] | None, typer.Option(help="The published methods to run; or all.")] = None,
    data: Annotated[
        Path, typer.Option(help="The folder of Fashion-MNIST's four files.")
    ] = fashion_mnist.DEBIAN_FOLDER,
    out: Annotated[Path, typer.Option(help="For models, finished runs and plots.")] = Path("runs/tta_small"),
) -> None:
    makers = {
        "default": lambda study: default_table(study, ("default", "balanced")),
        "reference": lambda study: default_table(study, ("reference",)),
        "records": records_table,
        "episodic": lambda study: methods_table(study, method or [*METHODS], episodic=True),
        "continual": lambda study: methods_table(study, method or [*METHODS], episodic=False),
        "ablation": ablation_table,
        "additions": additions_table,
        "recentring": recentring_table,
    }
    if (
        unknown := ({model} - {*fashion_mnist.MODELS})
        | ({*(table or ())} - {*makers})
        | ({*(method or ())} - {*METHODS})
    ):
        raise ValueError(f"unknown choice '{min(unknown)}'; see --help")
    study = Study(model, data, out)
    unadapted = study.runner.run(Setting("unadapted"), [*study.shifts(0), study.segment("score", "clean", 0)])
    print(f"Unadapted: {percent(unadapted[:-1]):.1f}% on the shifts, {percent(unadapted[-1:]):.1f}% clean")
    for name in table or makers:
        makers[name](study)


if __name__ == "__main__":
    cli.run(app)
