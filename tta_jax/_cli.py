"""The `dp-tta` command. Whatever is slow to import is imported inside a command, to keep `--help` quick."""

from pathlib import Path
from typing import Annotated, Any

import typer

import tta_jax
from _dp_io import cli, files
from _dp_nn import compile_cache
from tta_jax import _cli_output
from tta_jax._commands.method_names import METHODS

app = cli.new_app("Adapt an image classifier to unlabelled images, with differential privacy.")

Images = Annotated[
    Path,
    typer.Argument(
        metavar="IMAGES",
        help="A folder of images, a table of paths, or tar or zip archives: one, a folder, or 'part-*.tar'.",
    ),
]
PathColumn = Annotated[
    str | None, typer.Option(metavar="COLUMN", help="A table's column of paths. By default, path or file.")
]
Quoting = Annotated[
    str | None, typer.Option(help="How a CSV or TSV table uses quote marks: standard, none or backslash.")
]
Model = Annotated[
    str,
    typer.Option(
        metavar="ID_OR_DIR",
        help="An ONNX file or folder, or a transformers or timm folder or Hugging Face id.",
    ),
]
Trainable = Annotated[
    list[str] | None,
    typer.Option(
        metavar="PATTERN", help="Adapt the parameters so named, such as 'layer1.*'. Can be repeated."
    ),
]
Delta = Annotated[float, typer.Option(help="Probability allowed beyond the epsilon bound.")]
ClassShares = Annotated[
    Path | None,
    typer.Option(metavar="FILE.csv", help="Declare how common each class is: columns label and share."),
]
GroupBy = Annotated[
    str | None,
    typer.Option(
        metavar="folder|COLUMN", help="Protect people: one first-level folder each, or a table's column."
    ),
]
NoPrivacy = Annotated[bool, typer.Option("--no-privacy", help="Add no noise. No guarantee.")]
InsecureSeed = Annotated[int | None, typer.Option(help="Repeatable noise and order. No guarantee.")]
Precision = Annotated[
    str, typer.Option(help="Of the model's matrix products: float32, bfloat16, or auto for the faster.")
]


def _model_options(
    multi_label: Annotated[
        bool, typer.Option("--multi-label", help="Declare that each output is a yes or no of its own.")
    ] = False,
    labels: Annotated[Path | None, typer.Option(help="Bare ONNX: a file with one class name a line.")] = None,
    mean: Annotated[
        str | None, typer.Option(metavar="R,G,B", help="Bare ONNX: it takes (pixel * rescale - mean) / std.")
    ] = None,
    std: Annotated[str | None, typer.Option(metavar="R,G,B", help="Bare ONNX: see --mean.")] = None,
    rescale: Annotated[float | None, typer.Option(help="Bare ONNX: see --mean. By default, 1/255.")] = None,
    image_size: Annotated[
        str | None,
        typer.Option(metavar="H[,W]", help="Bare ONNX: its input size, if the graph leaves it open."),
    ] = None,
    resize: Annotated[
        int | None, typer.Option(help="Bare ONNX: resize the shorter side to this, and crop the centre.")
    ] = None,
    bgr: Annotated[bool, typer.Option("--bgr", help="Bare ONNX: it takes blue first and red last.")] = False,
) -> None:
    """The options of `load_classifier`, which every command takes."""


@app.command()
@cli.with_options_of(_model_options)
def adapt(
    images: Images,
    model: Model,
    out: Annotated[Path, typer.Option(help="A new folder for the adapted model and privacy.json.")],
    epsilon: Annotated[float | None, typer.Option(help="What this run costs each image or person.")] = None,
    delta: Delta = 1e-6,
    balanced: Annotated[
        bool, typer.Option("--balanced", help="Declare that all classes are about equally common.")
    ] = False,
    class_shares: ClassShares = None,
    reference_images: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", help="64 or more PUBLIC images like those that the model was trained on."
        ),
    ] = None,
    work: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", help="Keep progress here, so that a killed run carries on. Never share it."
        ),
    ] = None,
    no_verdict: Annotated[
        bool,
        typer.Option("--no-verdict", help="Skip the final verdict, which takes time and a little epsilon."),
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
    group_by: GroupBy = None,
    path_column: PathColumn = None,
    quoting: Quoting = None,
    new_records: Annotated[
        bool,
        typer.Option("--new-records", help="Declare that an adapted --model used none of these records."),
    ] = False,
    ledger: cli.Ledger = None,
    budget: cli.Budget = None,
    budget_delta: cli.BudgetDelta = None,
    skip_spent: cli.SkipSpent = False,
    copies: cli.Copies = None,
    trainable: Trainable = None,
    precision: Precision = "auto",
    approximate_gradients: Annotated[
        bool,
        typer.Option("--approximate-gradients", help="For models like ViT-B: quicker, but it gains less."),
    ] = False,
    no_privacy: NoPrivacy = False,
    insecure_seed: InsecureSeed = None,
    as_json: cli.JsonFlag = False,
    **model_options: Any,
) -> None:
    """Adapt a model to images, using each one once."""
    options = cli.forwarded(locals(), but=("model_options",)) | model_options
    compile_cache.enable()
    result = tta_jax.adapt_folder(**options)
    records = f"{len(result.predictions)} images"
    if group_by:
        records += f" of {result.records} people"
    cli.report(
        {"out": str(out), **_cli_output.judged_json(result)},
        f"Read {records} and saved the adapted model in {out}.\n{_cli_output.judged_text(result)}",
        as_json=as_json,
    )


@app.command()
@cli.with_options_of(_model_options)
def compare(
    images: Images,
    model: Model,
    source: Annotated[str, typer.Option(metavar="ID_OR_DIR", help="The model to compare it with.")],
    epsilon: Annotated[
        float | None, typer.Option(help="What the verdict costs each image or person.")
    ] = None,
    delta: Delta = 1e-6,
    class_shares: ClassShares = None,
    group_by: GroupBy = None,
    path_column: PathColumn = None,
    quoting: Quoting = None,
    ledger: cli.Ledger = None,
    budget: cli.Budget = None,
    budget_delta: cli.BudgetDelta = None,
    skip_spent: cli.SkipSpent = False,
    copies: cli.Copies = None,
    precision: Precision = "auto",
    no_privacy: NoPrivacy = False,
    insecure_seed: InsecureSeed = None,
    as_json: cli.JsonFlag = False,
    **model_options: Any,
) -> None:
    """Judge privately, without labels, whether a model is better or worse than another."""
    options = cli.forwarded(locals(), but=("model_options",)) | model_options
    compile_cache.enable()
    result = tta_jax.compare_folder(**options)
    cli.report(_cli_output.judged_json(result), _cli_output.judged_text(result), as_json=as_json)


@app.command()
@cli.with_options_of(_model_options)
def predict(
    images: Images,
    model: Model,
    predictions: Annotated[Path, typer.Option(help="The new CSV file. Not private.")],
    path_column: PathColumn = None,
    quoting: Quoting = None,
    precision: Precision = "auto",
    as_json: cli.JsonFlag = False,
    **model_options: Any,
) -> None:
    """Classify images without adapting."""
    from tta_jax._commands import predicting

    compile_cache.enable()
    files.require_new(predictions)
    rows = tta_jax.predict_folder(
        images, model=model, path_column=path_column, quoting=quoting, precision=precision, **model_options
    )
    predicting.write_csv(predictions, rows)
    cli.report(
        {"predictions": str(predictions), "records": len(rows)},
        f"Wrote {len(rows)} predictions to {predictions}. They are not private.",
        as_json=as_json,
    )


@app.command()
@cli.with_options_of(_model_options)
def evaluate(
    images: Images,
    model: Model,
    source: Annotated[
        str | None, typer.Option(metavar="ID_OR_DIR", help="The model before adaptation, to compare with.")
    ] = None,
    path_column: PathColumn = None,
    label_column: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="A table's column of classes. By default, label.")
    ] = None,
    quoting: Quoting = None,
    precision: Precision = "auto",
    as_json: cli.JsonFlag = False,
    **model_options: Any,
) -> None:
    """Score a model on images whose folders or table name their class by label, wnid or class index."""
    compile_cache.enable()
    found = tta_jax.evaluate_folder(
        images,
        model=model,
        source=source,
        path_column=path_column,
        label_column=label_column,
        quoting=quoting,
        precision=precision,
        **model_options,
    )
    cli.report(_cli_output.evaluation_json(found), _cli_output.evaluation_text(found), as_json=as_json)


@app.command()
@cli.with_options_of(_model_options)
def inspect(
    model: Model,
    trainable: Trainable = None,
    list_all: Annotated[bool, typer.Option("--all", help="List the frozen parameters too.")] = False,
    as_json: cli.JsonFlag = False,
    **model_options: Any,
) -> None:
    """Show a model's input, its classes, and the parameters that `adapt` would change."""
    from tta_jax._commands import inspecting

    found = inspecting.describe(model, trainable=trainable or (), **model_options)
    cli.report(found, _cli_output.description_text(found, list_all=list_all), as_json=as_json)


def main() -> None:
    cli.run(app)
