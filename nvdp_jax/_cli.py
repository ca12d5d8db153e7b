"""The `nvdp` command."""

from pathlib import Path
from typing import Annotated

import typer

from _dp_io import files, terminal
from nvdp_jax import Evaluation, Model, Receiver, Release, _table, train

app = terminal.new_app("Share texts as noisy vectors, with local differential privacy for each row.")

Data = Annotated[Path, typer.Argument(metavar="DATA", help="A .csv, .tsv (unquoted) or .jsonl file.")]
ModelFolder = Annotated[Path, typer.Option("--model", help="The folder that `nvdp train` wrote.")]
TextColumns = Annotated[
    list[str] | None, typer.Option("--text-column", help="The column of texts. Give it twice for pairs.")
]
NoPrivacy = Annotated[bool, typer.Option("--no-privacy", help="Add no noise. There is no guarantee.")]
InsecureSeed = Annotated[int | None, typer.Option(help="Make the run repeatable. There is no guarantee.")]

_TRAINING_IS_OPEN = "The weights, the receiver's included, and the training rows are not protected."


@app.command("train")
def train_command(
    data: Data,
    encoder: Annotated[str, typer.Option(help="A BERT checkpoint's folder or Hugging Face id.")],
    out: Annotated[Path, typer.Option(help="A new folder for the model.")],
    release_epsilon: Annotated[float | None, typer.Option(help="What releasing one row may cost.")] = None,
    delta: Annotated[float, typer.Option(help="For gaussian and nvib. The cap's delta is 0.")] = 1e-5,
    mechanism: Annotated[str, typer.Option(help="cap, gaussian or nvib.")] = "cap",
    text_columns: TextColumns = None,
    label_column: Annotated[str, typer.Option(help="The column of classes.")] = "label",
    dim: Annotated[int, typer.Option(help="The length of a released vector.")] = 8,
    slots: Annotated[int | None, typer.Option(help="Vectors for each row: 1, or 2 for nvib.")] = None,
    epochs: Annotated[int | None, typer.Option(help="Passes over DATA: 8, or more if it is small.")] = None,
    no_privacy: NoPrivacy = False,
    insecure_seed: InsecureSeed = None,
    as_json: terminal.JsonFlag = False,
) -> None:
    """Train a model on labelled texts. The training rows are not protected."""
    files.require_new(out)
    table = _table.read(data)
    model = train(
        table,
        encoder=encoder,
        release_epsilon=release_epsilon,
        delta=delta,
        mechanism=mechanism,
        text_columns=text_columns,
        label_column=label_column,
        dim=dim,
        slots=slots,
        epochs=epochs,
        no_privacy=no_privacy,
        insecure_seed=insecure_seed,
    )
    model.save(out)
    privacy, records = model.privacy, len(table.rows)
    terminal.warn(_TRAINING_IS_OPEN)
    terminal.report(
        {"out": str(out), "records": records, "privacy": privacy.to_dict()},
        f"Wrote {out}: from {records} rows of {' and '.join(model.text_columns)} "
        f"to the classes {', '.join(model.receiver.labels)}.\n"
        f"{'Its releases: ' * privacy.private}{privacy.summary()}",
        as_json=as_json,
    )


@app.command("release")
def release_command(
    data: Data,
    model: ModelFolder,
    out: Annotated[Path, typer.Option(help="A new safetensors file for the release.")],
    text_columns: TextColumns = None,
    no_privacy: NoPrivacy = False,
    insecure_seed: InsecureSeed = None,
    as_json: terminal.JsonFlag = False,
) -> None:
    """Turn texts into noisy vectors. Columns default to those of training."""
    files.require_new(out)
    release = Model.load(model).release(
        data, text_columns=text_columns, no_privacy=no_privacy, insecure_seed=insecure_seed
    )
    release.save(out)
    terminal.report(
        {"out": str(out), "records": len(release), "privacy": release.privacy.to_dict()},
        f"Wrote {len(release)} rows to {out}.\n{release.privacy.summary()}",
        as_json=as_json,
    )


@app.command("predict")
def predict_command(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A file that `nvdp release` wrote.")],
    model: Annotated[Path, typer.Option(help="The model's folder, or a copy of its receiver folder.")],
    predictions: Annotated[Path, typer.Option(help="A new CSV file: row, prediction, confidence.")],
    as_json: terminal.JsonFlag = False,
) -> None:
    """Classify a release. This needs no texts and no encoder."""
    files.require_new(predictions)
    release, receiver = Release.load(file), Receiver.load(model)
    rows = [
        (row, receiver.labels[chances.argmax()], f"{chances.max():.4f}")
        for row, chances in enumerate(receiver.probabilities(release))
    ]
    files.write_csv(predictions, ("row", "prediction", "confidence"), rows)
    terminal.report(
        {"predictions": str(predictions), "records": len(release)},
        f"Wrote {len(release)} predictions to {predictions}.",
        as_json=as_json,
    )


@app.command("evaluate")
def evaluate_command(
    data: Data,
    model: ModelFolder,
    text_columns: TextColumns = None,
    label_column: Annotated[str | None, typer.Option(help="The column of classes.")] = None,
    draws: Annotated[int, typer.Option(help="How many noise draws the score is averaged over.")] = 20,
    no_privacy: NoPrivacy = False,
    insecure_seed: InsecureSeed = None,
    as_json: terminal.JsonFlag = False,
) -> None:
    """Score the receiver on releases of labelled texts. The figures are not private."""
    found = Model.load(model).evaluate(
        data,
        text_columns=text_columns,
        label_column=label_column,
        draws=draws,
        no_privacy=no_privacy,
        insecure_seed=insecure_seed,
    )
    result = found._asdict() | {
        "certified": {"epsilon": found.certified.epsilon, "delta": found.certified.delta},
        "empirical": found.empirical and found.empirical._asdict(),
    }
    terminal.report(result, _describe(found), as_json=as_json)


def _describe(found: Evaluation) -> str:
    lines = [f"{found.metric.capitalize()} {found.score:.1%} on {found.records} rows."]
    if found.score_std:
        lines[0] += f" One release's score varies by {100 * found.score_std:.1f} points (standard deviation)."
    lines.append(found.certified.summary())
    if (empirical := found.empirical) is not None:
        lines.append(
            f"Empirical, for these rows only: greatest divergence of order {empirical.order:g} is "
            f"{terminal.rounded_up(empirical.max_divergence, 4)}, Bayesian epsilon "
            f"{terminal.rounded_up(empirical.bayesian_epsilon, 4)}."
        )
    return "\n".join(lines)


def main() -> None:
    terminal.run(app)
