"""The protocol of DP-TTA (arXiv 2606.01908) on ImageNet-C and ImageNet-R, with its settings. It resumes."""

import dataclasses
import functools
import hashlib
import itertools
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

import tta_jax
from _dp_io import cli
from tta_jax._commands import public_images
from tta_jax._images import batching, class_folders
from tta_jax.models._classifier import Classifier

from harness import choices, tables
from harness.tta_runs import ABLATIONS, DEFAULTS, Runner, Setting, percent, shuffled_segment
from sources import imagenet

PAPERS_MODEL = "timm/vit_base_patch16_224.augreg2_in21k_ft_in1k"
FORMS = ("original", "clip-only", "20", "15", "10", "5", "1")
# The authors' released settings: the original's rate, then (clip norm, rate) for each other form.
PUBLISHED: dict[str, dict[str, tuple[Any, ...]]] = {
    "continual": {
        "tent": (1e-4, (0.1, 0.5), (0.1, 0.1), (0.1, 0.05), (0.1, 0.05), (1, 0.001), (0.1, 0.005)),
        "eata": (5e-4, (0.1, 0.5), (1, 0.01), (1, 0.005), (1, 0.005), (10, 1e-4), (0.1, 0.005)),
        "sar": (0.005, (1, 0.1), (10, 5e-4), (10, 5e-4), (15, 1e-4), (15, 1e-4), (5, 1e-4)),
        "deyo": (5e-4, (10, 0.01), (10, 5e-5), (10, 5e-5), (1, 5e-4), (0.1, 0.005), (0.1, 0.005)),
        "deyo-come": (5e-4, (20, 0.01), (10, 0.001), (5, 0.001), (1, 0.005), (5, 0.001), (0.1, 0.005)),
    },
    "episodic": {
        "tent": (0.001, (1, 0.1), (1, 0.05), (0.1, 0.5), (0.1, 0.1), (0.1, 0.1), (1, 0.001)),
        "eata": (0.001, (30, 0.005), (10, 0.005), (0.1, 0.5), (0.1, 0.5), (0.1, 0.1), (0.1, 0.01)),
        "sar": (0.005, (5, 0.05), (1, 0.05), (10, 0.001), (1, 0.01), (0.1, 0.1), (0.1, 0.01)),
        "deyo": (0.001, (35, 0.005), (1, 0.01), (1, 0.01), (10, 0.001), (0.1, 0.1), (0.1, 0.001)),
        "deyo-come": (0.001, (20, 0.01), (10, 0.005), (1, 0.05), (0.1, 0.1), (0.1, 0.1), (0.1, 0.01)),
    },
}
# The paper gives no settings for its ablation, so these borrow Tent's and guess this threshold.
NORM_THRESHOLD = 10.0
REFERENCE_IMAGES = 256
LOGIT_SPREAD = 1.5  # a little over that of ViT-B's logits, so that re-centring clips few of them

app = cli.new_app(__doc__)


def preset(method: str, form: str, mode: str, rate: float | None = None) -> Setting | None:
    """The published setting, with `rate` if one is given; or None where a method has no such form."""
    if method in DEFAULTS:
        return Setting(method, epsilon=float(form)) if form.isdecimal() else None
    if method == "recentring":
        return Setting(method, epsilon=float(form), rate=LOGIT_SPREAD) if form.isdecimal() else None
    if form in ABLATIONS and method != "tent":
        return None
    setting = _published(method, form, mode)
    return setting if rate is None else dataclasses.replace(setting, rate=rate)


def _published(method: str, form: str, mode: str) -> Setting:
    original, *clipped = PUBLISHED[mode][method]
    if form in ("original", "loss filter", "norm filter"):
        return Setting(method, form, clip_norm=NORM_THRESHOLD, rate=original)
    if form.isdecimal():
        return Setting(method, "private", float(form), *clipped[FORMS.index(form) - 1])
    return Setting(method, form, clip_norm=clipped[0][0], rate=clipped[0][1])


def reference_photos(root: Path, classifier: Classifier, limit: int | None) -> np.ndarray:
    """Clean photos that the stream of the first seed leaves out."""
    photos = imagenet.official(root, imagenet.CLEAN)
    rows = np.random.default_rng(0).permutation(photos.size)[limit:][:REFERENCE_IMAGES]
    return np.stack([classifier.preprocess(photos.read(int(i))[0]) for i in rows])


def rendition_classes(data: imagenet.Labelled, wnids: Path | None) -> list[int]:
    if wnids is not None:
        return sorted(map(class_folders.imagenet_wnids().index, wnids.read_text().split()))
    classes = sorted({data.read(i)[1] for i in range(data.size)})
    if len(classes) != 200:
        raise ValueError(f"these images have {len(classes)} classes; list ImageNet-R's 200 in a --wnids file")
    return classes


@app.command()
def main(
    root: Annotated[Path, typer.Argument(help="The data's folder.")],
    source: Annotated[str, typer.Option(help="official, tfds, or generated from wnid folders.")] = "official",
    model: Annotated[str, typer.Option(help="A 1,000-class checkpoint.")] = PAPERS_MODEL,
    shift: Annotated[
        list[str] | None, typer.Option(help="A corruption, clean or imagenet_r; or all 15.")
    ] = None,
    severity: Annotated[int, typer.Option(min=1, max=5, help="Of the corruptions.")] = imagenet.SEVERITY,
    method: Annotated[
        list[str] | None, typer.Option(help=f"A published one, {', '.join(DEFAULTS)} or recentring.")
    ] = None,
    form: Annotated[list[str] | None, typer.Option(help=f"{', '.join(FORMS + ABLATIONS)}.")] = None,
    cell: Annotated[list[str] | None, typer.Option(help="METHOD:FORM, in place of the grid.")] = None,
    rate: Annotated[
        float | None, typer.Option(min=0, help="For the published methods, to tune them.")
    ] = None,
    episodic: Annotated[bool, typer.Option("--episodic", help="Reset before each shift.")] = False,
    limit: Annotated[int | None, typer.Option(min=1, help="Images for each shift.")] = None,
    seeds: Annotated[int, typer.Option(min=1, help="Runs of each setting.")] = 1,
    wnids: Annotated[
        Path | None, typer.Option(help="ImageNet-R's classes, to cut from other photos.")
    ] = None,
    fisher_images: Annotated[Path | None, typer.Option(help="Clean images for the original EATA.")] = None,
    out: Annotated[Path, typer.Option(help="For finished runs and plots.")] = Path("runs/tta_imagenet"),
) -> None:
    mode, shifts = "episodic" if episodic else "continual", shift or imagenet.CORRUPTIONS
    grid = itertools.product(method or [*PUBLISHED[mode], "default"], form or FORMS)
    cells = [text.partition(":")[::2] for text in cell] if cell else list(grid)
    methods, forms = zip(*cells, strict=True)
    choices.chosen([source], [*imagenet.SOURCES])
    choices.chosen(shifts, [*imagenet.CORRUPTIONS, imagenet.CLEAN, imagenet.RENDITIONS])
    choices.chosen(methods, [*PUBLISHED[mode], *DEFAULTS, "recentring"])
    choices.chosen(forms, FORMS + ABLATIONS)
    if "reference" in methods and not (source == "generated" and limit and seeds == 1):
        raise ValueError(
            "reference takes the photos that --limit leaves out, with --source generated and one seed"
        )
    if imagenet.RENDITIONS in shifts and len(shifts) > 1:
        raise ValueError("imagenet_r has classes of its own, so it runs alone")
    data = {name: imagenet.SOURCES[source](root, name, severity) for name in shifts}
    classes = list(range(1000))
    if imagenet.RENDITIONS in data:
        classes = rendition_classes(data[imagenet.RENDITIONS], wnids)
        data = {name: imagenet.restricted(images, classes) for name, images in data.items()}
    classifier = tta_jax.load_classifier(model)
    if len(classifier.labels) != 1000:
        raise ValueError(f"{model} has {len(classifier.labels)} classes, not ImageNet's 1,000")

    # The authors' clipped and private EATA had no working penalty, and their settings assume that.
    fisher = functools.cache(lambda: fisher_images and public_images.fisher(classifier, fisher_images))
    identity = repr((str(root.resolve()), source, severity, model, classes, fisher_images))
    runner = Runner(
        lambda params, images: classifier.apply(params, images)[:, np.array(classes)],
        classifier.params,
        len(classes),
        out / hashlib.sha256(identity.encode()).hexdigest()[:12],
        lambda setting: fisher() if (setting.method, setting.form) == ("eata", "original") else None,
        batching.microbatch_size(classifier),
        functools.cache(lambda: reference_photos(root, classifier, limit)),
    )
    streams = [
        [shuffled_segment(name, data[name], classifier.preprocess, seed, limit) for name in shifts]
        for seed in range(seeds)
    ]
    if source == "generated":
        print("These images come from your photos. They are NOT the official ImageNet-C or ImageNet-R.")
    unadapted = [runner.run(Setting("unadapted"), stream) for stream in streams]
    outcomes = {
        (name, column): [runner.run(setting, stream, episodic=episodic) for stream in streams]
        for name, column in cells
        if (setting := preset(name, column, mode, rate))
    }
    title = shifts[0] if len(shifts) == 1 else f"{len(shifts)} corruptions"
    for part, half in {"whole": False, "second-half": True}.items():
        baseline = float(np.mean([percent(run, second_half=half) for run in unadapted]))
        table: dict[str, dict[str, list[float]]] = {}
        for (name, column), runs in outcomes.items():
            label = f"eps {column}" if column.isdecimal() else column
            table.setdefault(name, {})[label] = [percent(run, second_half=half) for run in runs]
        heading = f"{title}, {mode}, {part} (unadapted: {baseline:.1f})"
        plot = out / f"{title.replace(' ', '-')}-{mode}-{part}.png"
        tables.publish(heading, table, plot, unit="online accuracy, %", baseline=baseline)
    if len(shifts) > 1:
        columns = {"unadapted": unadapted} | {":".join(key): runs for key, runs in outcomes.items()}
        by_shift = {
            name: {
                column: [percent([run[i]], second_half=True) for run in runs]
                for column, runs in columns.items()
            }
            for i, name in enumerate(shifts)
        }
        plot = out / f"by-shift-{mode}.png"
        tables.publish(
            f"Each shift, {mode}, second half", by_shift, plot, unit="online accuracy, %", baseline=0
        )


if __name__ == "__main__":
    cli.run(app)
