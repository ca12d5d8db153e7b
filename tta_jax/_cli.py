"""The `dp-tta` command. Whatever is slow to import is imported inside a command, to keep `--help` quick."""

from pathlib import Path
from typing import Annotated, Any

import typer

import tta_jax
from _dp_io import cli, files
from _dp_nn import compile_cache
from tta_jax._commands.method_names import METHODS

app = cli.new_app("Adapt an image classifier to unlabelled images, with differential privacy.")

Images = Annotated[
    Path, typer.Argument(metavar="IMAGES", help="A folder of images; subfolders are read too.")
]
Model = Annotated[
    str, typer.Option(metavar="ID_OR_DIR", help="A ViT or ConvNeXt: a Hugging Face id or a folder.")
]
Precision = Annotated[
    str, typer.Option(help="Of the model's matrix products: float32, bfloat16, or auto for the faster.")
]


@app.command()
def adapt(
    images: Images,
    model: Model,
    out: Annotated[Path, typer.Option(help="A new folder for the adapted model and privacy.json.")],
    epsilon: Annotated[float | None, typer.Option(help="What this run costs each image or person.")] = None,
    delta: Annotated[float, typer.Option(help="Probability allowed beyond the epsilon bound.")] = 1e-6,
    balanced: Annotated[
        bool, typer.Option("--balanced", help="Declare that all classes are about equally common.")
    ] = False,
    predictions: Annotated[
        Path | None, typer.Option(help="CSV of the online predictions. Not private.")
    ] = None,
    report: Annotated[
        Path | None, typer.Option(help="Plot of the stream (.png, .pdf, .svg). Not private.")
    ] = None,
    batch_size: Annotated[int, typer.Option(help="Images, or people, in a batch.")] = 64,
    method: Annotated[
        str, typer.Option(help=f"default, or a published one: {', '.join(METHODS)}.")
    ] = "default",
    window: Annotated[int | None, typer.Option(help="With --method: batches for each update.")] = None,
    learning_rate: Annotated[float | None, typer.Option(help="With --method: SGD's rate.")] = None,
    clip_norm: Annotated[
        float | None,
        typer.Option(help="With --method: the clip norm; with --no-privacy too, the clip-only form."),
    ] = None,
    fisher_images: Annotated[
        Path | None, typer.Option(help="With --method eata: a folder of PUBLIC images.")
    ] = None,
    group_by: Annotated[
        str | None, typer.Option(metavar="folder", help="Protect people: one first-level folder each.")
    ] = None,
    new_records: Annotated[
        bool,
        typer.Option("--new-records", help="Declare that an adapted --model used none of these records."),
    ] = False,
    ledger: cli.Ledger = None,
    budget: cli.Budget = None,
    budget_delta: cli.BudgetDelta = None,
    skip_spent: cli.SkipSpent = False,
    copies: cli.Copies = None,
    precision: Precision = "auto",
    no_privacy: Annotated[bool, typer.Option("--no-privacy", help="Add no noise. No guarantee.")] = False,
    insecure_seed: Annotated[
        int | None, typer.Option(help="Repeatable noise and order. No guarantee.")
    ] = None,
    as_json: cli.JsonFlag = False,
) -> None:
    """Adapt a model to a folder, using each image once."""
    options = cli.forwarded(locals())
    from _dp_io.privacy_record import PrivacyRecord

    compile_cache.enable()
    result = tta_jax.adapt_folder(**options)
    records = f"{len(result.predictions)} images"
    if group_by:
        records += f" of {result.records} people"
    cli.report(
        {"out": str(out), "records": result.records, "privacy": result.privacy},
        f"Read {records} and saved the adapted model in {out}.\n{PrivacyRecord.read(out).summary()}",
        as_json=as_json,
    )


@app.command()
def predict(
    images: Images,
    model: Model,
    predictions: Annotated[Path, typer.Option(help="The new CSV file. Not private.")],
    precision: Precision = "auto",
    as_json: cli.JsonFlag = False,
) -> None:
    """Classify a folder without adapting."""
    compile_cache.enable()
    files.require_new(predictions)
    rows = tta_jax.predict_folder(images, model=model, precision=precision)
    files.write_csv(predictions, tta_jax.Prediction._fields, rows)
    cli.report(
        {"predictions": str(predictions), "records": len(rows)},
        f"Wrote {len(rows)} predictions to {predictions}. They are not private.",
        as_json=as_json,
    )


@app.command()
def evaluate(
    images: Images,
    model: Model,
    source: Annotated[
        str | None, typer.Option(metavar="ID_OR_DIR", help="The model before adaptation, to compare with.")
    ] = None,
    precision: Precision = "auto",
    as_json: cli.JsonFlag = False,
) -> None:
    """Score a model on a folder with a subfolder for each class, named by label, wnid or class index."""
    compile_cache.enable()
    found = tta_jax.evaluate_folder(images, model=model, source=source, precision=precision)
    result: dict[str, Any] = {"metric": "accuracy", **found.accuracy._asdict(), "records": found.records}
    lines = [
        f"Accuracy on {found.records} images, with 95% intervals (not private):",
        _line("model", found.accuracy),
    ]
    if found.source and found.gain:
        result |= {"source": found.source._asdict(), "gain": found.gain._asdict()}
        lines += [_line("source", found.source), _line("gain", found.gain)]
    cli.report(result, "\n".join(lines), as_json=as_json)


def _line(name: str, estimate: "tta_jax.Estimate") -> str:
    return f"  {name:<7}{estimate.score:6.1%}  ({estimate.interval[0]:.1%} to {estimate.interval[1]:.1%})"


def main() -> None:
    cli.run(app)
