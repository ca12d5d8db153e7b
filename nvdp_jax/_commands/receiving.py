"""The receiver's commands. None of them costs the released rows any further privacy."""

from pathlib import Path
from typing import Annotated, Any

import nvdp_jax
from _dp_io import cli, files, messages
from _dp_io.privacy_record import PrivacyRecord
from _dp_nn import compile_cache
from nvdp_jax import _cli_output
from nvdp_jax._commands.options import (
    AudioColumn,
    Data,
    LabelColumn,
    ModelFolder,
    PredictionsFile,
    Quoting,
    ReleaseFile,
    TaskName,
    TextColumns,
    VectorColumn,
    option,
)


def predict(
    file: ReleaseFile,
    model: Annotated[
        Path, option("The model's folder, a copy of its receiver folder, or one from `nvdp fit`.")
    ],
    predictions: PredictionsFile,
    as_json: cli.JsonFlag = False,
) -> None:
    """Predict from a release. This needs no texts and no encoder."""
    files.require_new(predictions)
    compile_cache.enable()
    release, receiver = nvdp_jax.Release.load(file), nvdp_jax.Receiver.load(model)
    outputs = receiver._outputs(receiver._checked(release))
    if release.shuffled:
        messages.warn("the release is shuffled, so `row` is a place in the release, not in the owner's table")
    _write_predictions(predictions, receiver, outputs, as_json=as_json)


def count(
    file: ReleaseFile,
    model: Annotated[
        Path | None, option("The model's folder or its receiver folder. A release with labels needs none.")
    ] = None,
    as_json: cli.JsonFlag = False,
) -> None:
    """Estimate how common each class is in a release, corrected for the noise, with 95% intervals."""
    from nvdp_jax._model import receiver

    release = nvdp_jax.Release.load(file)
    head = nvdp_jax.Receiver.load(model) if model and not receiver.is_task_agnostic(model) else None
    found = nvdp_jax.count(release, head)
    cli.report(
        {"records": len(release), **_cli_output.shares_json(found)},
        _cli_output.shares(found, records=len(release)),
        as_json=as_json,
    )


def fit(
    file: ReleaseFile,
    out: Annotated[Path, option("A new folder for the head.")],
    labels: Annotated[
        Path | None, option("Your own labels: one for each row, or some with a column `row`.")
    ] = None,
    label_column: LabelColumn = None,
    quoting: Quoting = None,
    task: TaskName = None,
    clean_inputs: Annotated[
        bool, option("Fit for vectors without noise, to run with `nvdp classify`.", "--clean-inputs")
    ] = False,
    as_json: cli.JsonFlag = False,
) -> None:
    """Train a head of your own on a release, with its randomised labels or with --labels."""
    files.require_new(out)
    compile_cache.enable()
    release = nvdp_jax.Release.load(file)
    receiver = nvdp_jax.fit(
        release, labels, label_column=label_column, quoting=quoting, task=task, clean_inputs=clean_inputs
    )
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


def classify(
    data: Data,
    model: ModelFolder,
    predictions: PredictionsFile,
    receiver: Annotated[
        Path | None, option("A folder from `nvdp fit --clean-inputs`; by default the model's own head.")
    ] = None,
    text_columns: TextColumns = None,
    audio_column: AudioColumn = None,
    vector_column: VectorColumn = None,
    quoting: Quoting = None,
    as_json: cli.JsonFlag = False,
) -> None:
    """Predict from your own rows, with no noise. The predictions are not private."""
    from nvdp_jax._columns.input_columns import Named

    files.require_new(predictions)
    compile_cache.enable()
    loaded = nvdp_jax.Model.load(model)
    head = loaded.receiver if receiver is None else nvdp_jax.Receiver.load(receiver)
    outputs = loaded._clean_outputs(data, head, Named(text_columns, audio_column, vector_column), quoting)
    _write_predictions(predictions, head, outputs, as_json=as_json)


def _write_predictions(path: Path, receiver: "nvdp_jax.Receiver", outputs: Any, *, as_json: bool) -> None:
    files.write_csv(path, *_cli_output.predictions(receiver, outputs))
    cli.report(
        {"predictions": str(path), "records": len(outputs)},
        f"Wrote {len(outputs)} predictions to {path}.",
        as_json=as_json,
    )
