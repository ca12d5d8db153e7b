"""The owner's commands that make and score a model."""

from pathlib import Path
from typing import Annotated

import nvdp_jax
from _dp_io import cli, figures, files, messages
from _dp_nn import compile_cache
from nvdp_jax import _cli_output
from nvdp_jax._commands.options import (
    AudioColumn,
    Data,
    Delta,
    Dim,
    EncoderName,
    Epochs,
    FineTune,
    InsecureSeed,
    LabelColumn,
    LearningRate,
    MaxTokens,
    ModelFolder,
    NoPrivacy,
    Quoting,
    Slots,
    TaskName,
    TextColumns,
    VectorColumn,
    option,
)

_TRAINING_IS_OPEN = "The weights, the receiver's included, and the training rows are not protected."


def train(
    data: Data,
    out: Annotated[Path, option("A new folder for the model.")],
    encoder: EncoderName = None,
    release_epsilon: Annotated[float | None, option("What releasing one row may cost.")] = None,
    delta: Delta = 1e-5,
    mechanism: Annotated[
        str | None,
        option(
            "response, cap, gaussian or nvib; or, with no certificate, paper or vib. "
            "By default the cap, or for classes the better of it and response."
        ),
    ] = None,
    text_columns: TextColumns = None,
    audio_column: AudioColumn = None,
    vector_column: VectorColumn = None,
    label_column: LabelColumn = None,
    quoting: Quoting = None,
    task: TaskName = None,
    task_agnostic: Annotated[
        bool, option("Read no labels; receivers use `nvdp fit`.", "--task-agnostic")
    ] = False,
    dim: Dim = None,
    slots: Slots = None,
    max_tokens: MaxTokens = None,
    fine_tune: FineTune = False,
    epochs: Epochs = None,
    learning_rate: LearningRate = None,
    mean_norm: Annotated[float | None, option("paper: the greatest norm of a component's mean.")] = None,
    alpha_max: Annotated[float | None, option("paper: the greatest pseudo-count.")] = None,
    alpha_min: Annotated[float | None, option("paper: the least pseudo-count; 0 by default.")] = None,
    skip_rules: Annotated[
        list[str] | None, option("paper: do not clip the mean, std or alpha.", "--skip-rule")
    ] = None,
    no_clipping: Annotated[bool, option("paper: skip all three rules.", "--no-clipping")] = False,
    kl_weight: Annotated[
        float | None, option("paper, vib: the KL losses' first weight; 0.01 by default.")
    ] = None,
    freeze: Annotated[bool, option("paper, vib: leave the encoder as it is.", "--freeze")] = False,
    train_epsilon: Annotated[
        float | None, option("Protect the training rows too, at this cost a row.")
    ] = None,
    train_delta: Annotated[float | None, option("The delta of --train-epsilon; 1e-6 by default.")] = None,
    classes: Annotated[
        list[str] | None, option("With --train-epsilon: once for each class.", "--class")
    ] = None,
    score_range: Annotated[
        tuple[float, float] | None, option("With --train-epsilon: the least and greatest score.")
    ] = None,
    no_privacy: NoPrivacy = False,
    insecure_seed: InsecureSeed = None,
    as_json: cli.JsonFlag = False,
) -> None:
    """Train a model on texts, clips or vectors. Only --train-epsilon protects the training rows."""
    options = cli.forwarded(locals(), but=("data", "quoting", "out"))
    options["skip_rules"] = skip_rules or ()
    from nvdp_jax._columns import label_columns, training_table
    from nvdp_jax._columns.input_columns import Named

    files.require_new(out)
    compile_cache.enable()
    table = training_table.read(
        data,
        encoder,
        quoting=quoting,
        named=Named(text_columns, audio_column, vector_column),
        label_column=label_columns.named(label_column),
        task_agnostic=task_agnostic,
    )
    model = nvdp_jax.train(table, **options)
    model.save(out)
    if not (model.privacy.training and model.privacy.training.private):
        messages.warn(_TRAINING_IS_OPEN)
    cli.report(
        {"out": str(out), "records": len(table), "privacy": model.privacy.to_dict(), "choice": model.choice},
        f"Wrote {out}: from {len(table)} rows of {_cli_output.model(model)}",
        as_json=as_json,
    )


def preview(
    data: Data,
    epsilons: Annotated[list[float], option("A release epsilon to try. Repeat it.", "--epsilon")],
    plot: Annotated[Path | None, option("A new PNG, PDF or SVG file for the plot.")] = None,
    mechanisms: Annotated[
        list[str] | None, option("response, cap, gaussian or nvib; by default all that suit.", "--mechanism")
    ] = None,
    encoder: EncoderName = None,
    delta: Delta = 1e-5,
    text_columns: TextColumns = None,
    audio_column: AudioColumn = None,
    vector_column: VectorColumn = None,
    label_column: LabelColumn = None,
    quoting: Quoting = None,
    task: TaskName = None,
    dim: Dim = None,
    slots: Slots = None,
    max_tokens: MaxTokens = None,
    fine_tune: FineTune = False,
    epochs: Epochs = None,
    learning_rate: LearningRate = None,
    insecure_seed: InsecureSeed = None,
    as_json: cli.JsonFlag = False,
) -> None:
    """Score each mechanism at each epsilon, on rows set aside. It writes no model, and is not private."""
    options = cli.forwarded(locals(), but=("plot",))
    if plot is not None:
        figures.require_possible(plot)
    compile_cache.enable()
    found = nvdp_jax.preview(**options)
    if plot is not None:
        _cli_output.draw_preview(found, plot)
    cli.report(found._asdict() | {"plot": plot and str(plot)}, _cli_output.preview(found), as_json=as_json)


def evaluate(
    data: Data,
    model: ModelFolder,
    text_columns: TextColumns = None,
    audio_column: AudioColumn = None,
    vector_column: VectorColumn = None,
    label_column: LabelColumn = None,
    quoting: Quoting = None,
    receiver: Annotated[
        Path | None, option("A folder from `nvdp fit`, to score instead of the model's head.")
    ] = None,
    draws: Annotated[int, option("How many noise draws the score is averaged over.")] = 20,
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
