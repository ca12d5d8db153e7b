"""`train`, the keyword interface to `options` and `pipeline`."""

from collections.abc import Sequence
from pathlib import Path

from nvdp_jax._columns import bare_data
from nvdp_jax._model.model import Model
from nvdp_jax._training import pipeline
from nvdp_jax._training.options import TrainingOptions
from nvdp_jax.encoders._encoder import Encoder


def train(
    data: bare_data.Data,
    *,
    encoder: str | Path | Encoder | None = None,
    labels: bare_data.Labels = None,
    release_epsilon: float | None = None,
    delta: float = 1e-5,
    mechanism: str | None = None,
    text_columns: Sequence[str] | None = None,
    audio_column: str | None = None,
    vector_column: str | None = None,
    label_column: str | Sequence[str] | None = None,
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
        data: A table's path; `tfds:NAME:SPLIT`; a DataFrame or an Arrow table; rows such as
            `[{"text": "fine", "label": 1}]`; or, with `labels`, a list of texts or an array of vectors.
        encoder: The folder or Hugging Face id of a text encoder or a Wav2Vec2 checkpoint. Without one, the
            rows are vectors.
        labels: For a list of texts or an array: each row's label, or a mapping from several tasks' names to
            their labels.
        release_epsilon: What one release of one row may cost.
        delta: For every mechanism but the cap and randomised response, whose delta is 0.
        mechanism: "response", "cap", "gaussian" or "nvib"; or, with no certificate, "paper" or "vib". By
            default the cap; but for classes, unless `dim` or `slots` is given, the better of it and
            "response". `Model.choice` says which.
        text_columns: One column, or two for pairs. By default "sentence", "text" or a GLUE pair.
        audio_column: The column of clips' paths. By default "audio", "path" or "file".
        vector_column: The column of vectors. By default "embedding", "embeddings" or "vector".
        label_column: By default "label" or one of GLUE's. A list of columns gives a task for each.
        quoting: How a CSV or TSV file quotes its cells: "standard", "backslash" or "none". By default it is
            standard, except in a TSV file whose header has no quotes.
        task: "classification" or "regression". By default, labels that are fractions mean regression.
        task_agnostic: Reads no labels, and projects each row's mean state onto its principal components.
        dim: The length of a released vector. By default it follows from epsilon and the task.
        slots: The vectors released for a row. By default 1, or 2 for "nvib".
        max_tokens: Where a row is cut; for audio, in frames. By default the checkpoint's own length, and
            at most 128 for a published model.
        fine_tune: Trains a certified model's encoder too.
        epochs: Passes over `data`; those of fine-tuning, where there is any.
        learning_rate: The peak rate of fine-tuning, or of a published model.
        mean_norm: For "paper": the greatest norm of a component's mean.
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
        classes: With `train_epsilon`: the public labels. A row with any other adds nothing. With several
            label columns, each is written `COLUMN=LABEL`.
        score_range: With `train_epsilon`: the public least and greatest score. Others are moved into it.
        no_privacy: Trains without noise, in place of `release_epsilon` or the clipping rules.
        insecure_seed: Makes the weights repeatable.
    """
    options = TrainingOptions.from_keywords(locals())
    return pipeline.train_model(data, encoder, options)
