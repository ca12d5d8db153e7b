"""From a table and the options of `nvdp train` to a `Model`."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from _dp_io import checks
from _dp_io.tables import reading
from nvdp_jax._columns import input_columns, label_columns
from nvdp_jax._model.model import Model
from nvdp_jax._privacy import mechanisms
from nvdp_jax._privacy.mechanisms import Mechanism
from nvdp_jax._published import paper_networks
from nvdp_jax._published.paper_networks import PublishedOptions
from nvdp_jax._training import dp_sgd_examples, examples
from nvdp_jax._training.pipeline import Run
from nvdp_jax.encoders import _load
from nvdp_jax.encoders._encoder import Encoder

_TRAIN_DELTA = 1e-6
_PAPERS_TOKENS = 128


def train(
    data: reading.Data,
    *,
    encoder: str | Path | Encoder,
    release_epsilon: float | None = None,
    delta: float = 1e-5,
    mechanism: str = "cap",
    text_columns: Sequence[str] | None = None,
    audio_column: str | None = None,
    label_column: str | None = None,
    quoting: str | None = None,
    task: str | None = None,
    task_agnostic: bool = False,
    dim: int | None = None,
    slots: int | None = None,
    max_tokens: int | None = None,
    fine_tune: bool = False,
    epochs: int | None = None,
    learning_rate: float | None = None,
    mean_norm: float | None = None,
    alpha_max: float | None = None,
    alpha_min: float | None = None,
    skip_rules: Sequence[str] = (),
    no_clipping: bool = False,
    kl_weight: float | None = None,
    freeze: bool = False,
    train_epsilon: float | None = None,
    train_delta: float | None = None,
    classes: Sequence[str] | None = None,
    score_range: tuple[float, float] | None = None,
    no_privacy: bool = False,
    insecure_seed: int | None = None,
) -> Model:
    """Trains a model whose releases are certified at `release_epsilon` a row, or a published one.

    Without `train_epsilon`, the weights and the rows of `data` are not protected. Rows without an input or a
    label are left out, with a warning.

    Args:
        data: The path of a CSV, TSV or JSON Lines file; `tfds:NAME:SPLIT`; or rows such as
            `[{"text": "fine", "label": 1}]`.
        encoder: The folder or Hugging Face id of a BERT, RoBERTa or Wav2Vec2 checkpoint.
        release_epsilon: What one release of one row may cost.
        delta: For every mechanism but the cap, whose delta is 0.
        mechanism: "cap", "gaussian" or "nvib"; or, with no certificate, "paper" or "vib".
        text_columns: One column, or two for pairs. By default "sentence", "text" or a GLUE pair.
        audio_column: The column of clips' paths. By default "audio", "path" or "file".
        label_column: By default "label" or one of GLUE's.
        quoting: How a CSV or TSV file quotes its cells: "standard", "backslash" or "none". By default it is
            standard, except in a TSV file whose header has no quotes.
        task: "classification" or "regression". By default, labels that are fractions mean regression.
        task_agnostic: Reads no labels, and keeps what it can of each row's mean state.
        dim: The length of a released vector. By default it follows from epsilon and the task.
        slots: The vectors released for a row. By default 1, or 2 for "nvib".
        max_tokens: Where a row is cut; for audio, in frames. By default the checkpoint's own length, and
            at most 128 for a published model.
        fine_tune: Trains a certified model's encoder too.
        epochs: Passes over `data`; those of fine-tuning, where there is any.
        learning_rate: The peak rate of fine-tuning, or of a published model.
        mean_norm: For "paper": the greatest norm of a slot's mean.
        alpha_max: For "paper": the greatest pseudo-count.
        alpha_min: For "paper": the least pseudo-count; by default 0.
        skip_rules: For "paper": the clipping rules to switch off, among "mean", "std" and "alpha".
        no_clipping: For "paper": switches all three off.
        kl_weight: For a published model: the weight of its KL losses at the start; by default 0.01.
        freeze: Leaves a published model's encoder as it is.
        train_epsilon: Trains by DP-SGD, so that the whole model is private at this epsilon when one row of
            `data` is replaced. It needs the `poisson` extra, a frozen encoder, a certified mechanism, and
            one of `classes`, `score_range` and `task_agnostic`.
        train_delta: The delta of `train_epsilon`; by default 1e-6.
        classes: With `train_epsilon`: the public labels. A row with any other adds nothing.
        score_range: With `train_epsilon`: the public least and greatest score. Others are moved into it.
        no_privacy: Trains without noise, in place of `release_epsilon` or the clipping rules.
        insecure_seed: Makes the weights repeatable.
    """
    if mechanism not in (names := (*mechanisms.NAMES, *paper_networks.NAMES)):
        raise ValueError(f"mechanism must be one of {', '.join(names)}; got {mechanism!r}")
    clipping: dict[str, Any] = {
        "mean_norm": mean_norm,
        "alpha_max": alpha_max,
        "alpha_min": alpha_min,
        "no_clipping": no_clipping,
        "kl_weight": kl_weight,
    }
    paper = None
    if mechanism in paper_networks.NAMES:
        why = f"--mechanism {mechanism}, which has no certificate"
        _refuse(
            why,
            release_epsilon=release_epsilon,
            dim=dim,
            slots=slots,
            task_agnostic=task_agnostic,
            train_epsilon=train_epsilon,
        )
        paper = PublishedOptions.from_options(
            mechanism, no_privacy=no_privacy, skip_rules=skip_rules, **clipping
        )
        checks.probability("delta", delta)
    else:
        _refuse(f"--mechanism {mechanism}", skip_rule=skip_rules or None, **clipping)
        if bool(no_privacy) == (release_epsilon is not None):
            raise ValueError("give either --release-epsilon or, for a model with no guarantee, --no-privacy")
        if release_epsilon is not None:
            checks.positive("the release epsilon", release_epsilon)
        if not fine_tune:
            _refuse("a frozen encoder", learning_rate=learning_rate)
        calibrate = functools.partial(
            Mechanism.calibrate, mechanism, release_epsilon, delta=delta, slots=slots, dim=dim
        )
        calibrate()
    if freeze:
        _refuse("--freeze", fine_tune=fine_tune)
    if task_agnostic:
        _refuse(
            "--task-agnostic",
            label_column=label_column,
            task=task,
            fine_tune=fine_tune,
            class_=classes,
            score_range=score_range,
        )
    declared = None
    if train_epsilon is None:
        _refuse(
            "training that has no --train-epsilon",
            train_delta=train_delta,
            class_=classes,
            score_range=score_range,
        )
    else:
        _refuse("--train-epsilon", fine_tune=fine_tune, no_privacy=no_privacy)
        checks.positive("the training epsilon", train_epsilon)
        train_delta = checks.probability(
            "the training delta", _TRAIN_DELTA if train_delta is None else train_delta
        )
        declared = None if task_agnostic else dp_sgd_examples.task(classes, score_range, task)
    epochs = None if epochs is None else checks.integer("epochs", epochs)
    learning_rate = None if learning_rate is None else checks.positive("the learning rate", learning_rate)
    checks.seed("insecure_seed", insecure_seed)

    table = reading.read(data, quoting=quoting)
    named = (text_columns or audio_column) and (label_column or task_agnostic)
    if train_epsilon is not None and not (table.has_header or named):
        raise ValueError(
            f"{table.name} has no header, so one row's keys could choose the columns for all; with "
            "--train-epsilon, name them with --text-column or --audio-column, and --label-column"
        )
    if not task_agnostic:
        label_column = label_column or label_columns.usual_column(table)
        table.cells(label_column, option="--label-column")
    if not isinstance(encoder, Encoder):
        encoder = _load.load(
            encoder, max_tokens=max_tokens, default_at_most=_PAPERS_TOKENS if paper else None
        )
    columns = input_columns.columns(table, encoder, text_columns, audio_column)
    frozen = freeze if paper else not fine_tune
    run = Run(encoder, tuple(columns), label_column, frozen, epochs, learning_rate, insecure_seed)
    if train_epsilon is not None and train_delta is not None:
        noise = calibrate(outputs=declared.outputs if declared else encoder.width)
        return run.private(table, declared, noise, epsilon=train_epsilon, delta=train_delta)
    usable = examples.read(table, encoder, columns, label_column, task)
    if paper:
        return run.published(usable, paper, delta)
    return run.certified(usable, calibrate(outputs=usable.task.outputs if usable.task else encoder.width))


def _refuse(context: str, **options: object) -> None:
    for name, value in options.items():
        if value is not None and value is not False:
            raise ValueError(f"--{name.strip('_').replace('_', '-')} does not go with {context}")
