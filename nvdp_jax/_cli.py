"""The `nvdp` command. Whatever needs JAX or NumPy is imported on first use, so that `--help` is quick."""

from pathlib import Path
from typing import Annotated, Any

import typer

import nvdp_jax
from _dp_io import cli, files, messages
from _dp_io.privacy_record import PrivacyRecord
from _dp_nn import compile_cache
from nvdp_jax import _cli_output

app = cli.new_app("Share texts or speech as noisy vectors, with local differential privacy for each row.")


def _option(text: str, *names: str) -> Any:
    return typer.Option(*names, help=text)


Data = Annotated[str, typer.Argument(metavar="DATA", help="A .csv, .tsv or .jsonl file, or tfds:NAME:SPLIT.")]
ReleaseFile = Annotated[Path, typer.Argument(metavar="FILE", help="A file that `nvdp release` wrote.")]
ModelFolder = Annotated[Path, _option("The folder that `nvdp train` wrote.", "--model")]
TextColumns = Annotated[
    list[str] | None, _option("The column of texts. Give it twice for pairs.", "--text-column")
]
AudioColumn = Annotated[str | None, _option("The column of clips' paths, relative to DATA's folder.")]
LabelColumn = Annotated[str | None, _option("The column of classes or scores.")]
Quoting = Annotated[
    str | None,
    _option("How the table quotes cells: standard, backslash or none. By default its header decides."),
]
TaskName = Annotated[str | None, _option("classification or regression; by default, told from the labels.")]
NoPrivacy = Annotated[bool, _option("Add no noise. There is no guarantee.", "--no-privacy")]
InsecureSeed = Annotated[int | None, _option("Make the run repeatable. There is no guarantee.")]

_TRAINING_IS_OPEN = "The weights, the receiver's included, and the training rows are not protected."


@app.command("train")
def train_command(
    data: Data,
    encoder: Annotated[str, _option("A BERT, RoBERTa or Wav2Vec2 checkpoint's folder or Hugging Face id.")],
    out: Annotated[Path, _option("A new folder for the model.")],
    release_epsilon: Annotated[float | None, _option("What releasing one row may cost.")] = None,
    delta: Annotated[float, _option("For all but the cap, whose delta is 0.")] = 1e-5,
    mechanism: Annotated[
        str, _option("cap, gaussian or nvib; or, with no certificate, paper or vib.")
    ] = "cap",
    text_columns: TextColumns = None,
    audio_column: AudioColumn = None,
    label_column: LabelColumn = None,
    quoting: Quoting = None,
    task: TaskName = None,
    task_agnostic: Annotated[
        bool, _option("Read no labels; receivers use `nvdp fit`.", "--task-agnostic")
    ] = False,
    dim: Annotated[int | None, _option("The length of a released vector: 8 or more by default.")] = None,
    slots: Annotated[int | None, _option("Vectors for each row: 1, or 2 for nvib.")] = None,
    max_tokens: Annotated[int | None, _option("Where a row is cut; for audio, in frames of 20 ms.")] = None,
    fine_tune: Annotated[bool, _option("Train the encoder too.", "--fine-tune")] = False,
    epochs: Annotated[int | None, _option("Passes over DATA.")] = None,
    learning_rate: Annotated[float | None, _option("For fine-tuning, paper and vib.")] = None,
    mean_norm: Annotated[float | None, _option("paper: the greatest norm of a component's mean.")] = None,
    alpha_max: Annotated[float | None, _option("paper: the greatest pseudo-count.")] = None,
    alpha_min: Annotated[float | None, _option("paper: the least pseudo-count; 0 by default.")] = None,
    skip_rules: Annotated[
        list[str] | None, _option("paper: do not clip the mean, std or alpha.", "--skip-rule")
    ] = None,
    no_clipping: Annotated[bool, _option("paper: skip all three rules.", "--no-clipping")] = False,
    kl_weight: Annotated[
        float | None, _option("paper, vib: the KL losses' first weight; 0.01 by default.")
    ] = None,
    freeze: Annotated[bool, _option("paper, vib: leave the encoder as it is.", "--freeze")] = False,
    train_epsilon: Annotated[
        float | None, _option("Protect the training rows too, at this cost a row.")
    ] = None,
    train_delta: Annotated[float | None, _option("The delta of --train-epsilon; 1e-6 by default.")] = None,
    classes: Annotated[
        list[str] | None, _option("With --train-epsilon: once for each class.", "--class")
    ] = None,
    score_range: Annotated[
        tuple[float, float] | None, _option("With --train-epsilon: the least and greatest score.")
    ] = None,
    no_privacy: NoPrivacy = False,
    insecure_seed: InsecureSeed = None,
    as_json: cli.JsonFlag = False,
) -> None:
    """Train a model on texts or clips. Only --train-epsilon protects the training rows."""
    options = cli.forwarded(locals(), but=("data", "quoting", "out"))
    options["skip_rules"] = skip_rules or ()
    from nvdp_jax._columns import training_table

    files.require_new(out)
    compile_cache.enable()
    table = training_table.read(
        data,
        encoder,
        quoting=quoting,
        text_columns=text_columns,
        audio_column=audio_column,
        label_column=label_column,
        task_agnostic=task_agnostic,
    )
    model = nvdp_jax.train(table, **options)
    model.save(out)
    if not (model.privacy.training and model.privacy.training.private):
        messages.warn(_TRAINING_IS_OPEN)
    cli.report(
        {"out": str(out), "records": len(table.rows), "privacy": model.privacy.to_dict()},
        f"Wrote {out}: from {len(table.rows)} rows of {_cli_output.model(model)}",
        as_json=as_json,
    )


@app.command("release")
def release_command(
    data: Data,
    model: ModelFolder,
    out: Annotated[Path, _option("A new safetensors file for the release.")],
    text_columns: TextColumns = None,
    audio_column: AudioColumn = None,
    label_epsilon: Annotated[float | None, _option("Add randomised labels, at this further cost.")] = None,
    label_column: LabelColumn = None,
    quoting: Quoting = None,
    group_by: Annotated[str | None, _option("The column of people; epsilon is then per person.")] = None,
    max_rows: Annotated[
        int | None, _option("With --group-by: how many of a person's rows share epsilon; 1 by default.")
    ] = None,
    ledger: cli.Ledger = None,
    budget: cli.Budget = None,
    budget_delta: cli.BudgetDelta = None,
    id_column: Annotated[str | None, _option("With --ledger: the column of the rows' public ids.")] = None,
    skip_spent: cli.SkipSpent = False,
    copies: cli.Copies = None,
    no_privacy: Annotated[
        bool, _option("No guarantee, and no noise but a published model's.", "--no-privacy")
    ] = False,
    insecure_seed: InsecureSeed = None,
    as_json: cli.JsonFlag = False,
) -> None:
    """Turn texts or clips into noisy vectors. Columns default to those of training."""
    options = cli.forwarded(locals(), but=("model", "out"))
    files.require_new(out)
    files.require_apart(out, ledger)
    compile_cache.enable()
    release = nvdp_jax.Model.load(model).release(**options)
    release.save(out)
    cli.report(
        {"out": str(out), "records": len(release), "privacy": release.privacy.to_dict()},
        f"Wrote {len(release)} rows to {out}.\n{_cli_output.guarantee(release.privacy)}",
        as_json=as_json,
    )


@app.command("predict")
def predict_command(
    file: ReleaseFile,
    model: Annotated[
        Path, _option("The model's folder, a copy of its receiver folder, or one from `nvdp fit`.")
    ],
    predictions: Annotated[Path, _option("A new CSV file: row, prediction and, for classes, confidence.")],
    as_json: cli.JsonFlag = False,
) -> None:
    """Predict from a release. This needs no texts and no encoder."""
    files.require_new(predictions)
    compile_cache.enable()
    release = nvdp_jax.Release.load(file)
    files.write_csv(predictions, *_cli_output.predictions(nvdp_jax.Receiver.load(model), release))
    cli.report(
        {"predictions": str(predictions), "records": len(release)},
        f"Wrote {len(release)} predictions to {predictions}.",
        as_json=as_json,
    )


@app.command("fit")
def fit_command(
    file: ReleaseFile,
    out: Annotated[Path, _option("A new folder for the head.")],
    labels: Annotated[
        Path | None, _option("Your own labels: one for each row, or some with a column `row`.")
    ] = None,
    label_column: LabelColumn = None,
    quoting: Quoting = None,
    task: TaskName = None,
    as_json: cli.JsonFlag = False,
) -> None:
    """Train a head of your own on a release, with its randomised labels or with --labels."""
    files.require_new(out)
    compile_cache.enable()
    release = nvdp_jax.Release.load(file)
    receiver = nvdp_jax.fit(release, labels, label_column=label_column, quoting=quoting, task=task)
    receiver.save(out)
    if labels is not None:
        messages.warn("The head does not protect the labels given as --labels.")
    record = PrivacyRecord.read(out)
    cli.report(
        {"out": str(out), "records": len(release), "privacy": record.to_dict()},
        f"Wrote {out}: from a release of {len(release)} rows to {_cli_output.task(receiver)}.\n"
        f"The release: {_cli_output.guarantee(record)}",
        as_json=as_json,
    )


@app.command("evaluate")
def evaluate_command(
    data: Data,
    model: ModelFolder,
    text_columns: TextColumns = None,
    audio_column: AudioColumn = None,
    label_column: LabelColumn = None,
    quoting: Quoting = None,
    receiver: Annotated[
        Path | None, _option("A folder from `nvdp fit`, to score instead of the model's head.")
    ] = None,
    draws: Annotated[int, _option("How many noise draws the score is averaged over.")] = 20,
    no_privacy: NoPrivacy = False,
    insecure_seed: InsecureSeed = None,
    as_json: cli.JsonFlag = False,
) -> None:
    """Score a receiver on releases of labelled rows. The figures are not private."""
    options = cli.forwarded(locals(), but=("model", "receiver"))
    compile_cache.enable()
    loaded = nvdp_jax.Model.load(model)
    found = loaded.evaluate(
        receiver=None if receiver is None else nvdp_jax.Receiver.load(receiver), **options
    )
    cli.report(_cli_output.evaluation_json(found), _cli_output.evaluation(found), as_json=as_json)


def main() -> None:
    cli.run(app)
