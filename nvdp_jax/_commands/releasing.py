"""The owner's command that makes a release."""

from pathlib import Path
from typing import Annotated

import nvdp_jax
from _dp_io import cli, files
from _dp_nn import compile_cache
from nvdp_jax import _cli_output
from nvdp_jax._commands.options import (
    AudioColumn,
    Data,
    InsecureSeed,
    LabelColumn,
    ModelFolder,
    Quoting,
    TextColumns,
    VectorColumn,
    option,
)


def release(
    data: Data,
    model: ModelFolder,
    out: Annotated[Path, option("A new safetensors file for the release.")],
    text_columns: TextColumns = None,
    audio_column: AudioColumn = None,
    vector_column: VectorColumn = None,
    label_epsilon: Annotated[float | None, option("Add randomised labels, at this further cost.")] = None,
    label_column: LabelColumn = None,
    classes: Annotated[
        list[str] | None,
        option("With --label-epsilon: once for each class; by default the model's.", "--class"),
    ] = None,
    score_range: Annotated[
        tuple[float, float] | None, option("With --label-epsilon: the least and greatest score.")
    ] = None,
    shuffle: Annotated[
        bool,
        option("Put the rows in a secret order, which gives a large file a smaller epsilon.", "--shuffle"),
    ] = False,
    shuffle_delta: Annotated[float | None, option("The delta of that epsilon; 1e-6 by default.")] = None,
    quoting: Quoting = None,
    group_by: Annotated[str | None, option("The column of people; epsilon is then per person.")] = None,
    max_rows: Annotated[
        int | None, option("With --group-by: how many of a person's rows share epsilon; 1 by default.")
    ] = None,
    ledger: cli.Ledger = None,
    budget: cli.Budget = None,
    budget_delta: cli.BudgetDelta = None,
    id_column: Annotated[str | None, option("With --ledger: the column of the rows' public ids.")] = None,
    skip_spent: cli.SkipSpent = False,
    copies: cli.Copies = None,
    no_privacy: Annotated[
        bool, option("No guarantee, and no noise but a published model's.", "--no-privacy")
    ] = False,
    insecure_seed: InsecureSeed = None,
    as_json: cli.JsonFlag = False,
) -> None:
    """Turn texts, clips or vectors into noisy vectors. Columns default to those of training."""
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
