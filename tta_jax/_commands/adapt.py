"""Adapting a checkpoint to a folder of images, and saving it with its privacy record."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from _dp_io import figures, files, messages, privacy_record
from accounting._shared import Admission, LedgerOptions, chains, paid_for
from tta_jax._commands import adapt_options, earlier_runs, stream_plot
from tta_jax._commands.adapt_loop import AdaptLoop
from tta_jax._commands.adapt_options import AdaptOptions
from tta_jax._commands.predicting import Prediction
from tta_jax._images import batching, discovery
from tta_jax._images.discovery import Record
from tta_jax.models._classifier import load_classifier


@dataclasses.dataclass(frozen=True)
class Adaptation:
    """What `adapt_folder` did.

    Attributes:
        privacy: The adapted model's guarantee, as saved in `privacy.json`: its `epsilon`, `delta`, `unit`,
            `mechanism` and what is `not_covered`. Without a guarantee, `private` is False.
        predictions: What the model predicted for each image as it adapted, in the order of the stream.
            They are not private.
        records: The number of images, or with `group_by` of people.
    """

    privacy: dict[str, Any]
    predictions: list[Prediction]
    records: int


def adapt_folder(
    images: str | Path,
    *,
    model: str | Path,
    out: str | Path,
    predictions: str | Path | None = None,
    report: str | Path | None = None,
    new_records: bool = False,
    ledger: str | Path | None = None,
    budget: float | None = None,
    budget_delta: float | None = None,
    skip_spent: bool = False,
    copies: str | None = None,
    **settings: Any,
) -> Adaptation:
    """Does what `dp-tta adapt` does; `settings` are its other options, such as `epsilon=10`.

    Each image is used once, in a secret random order. The new folder `out` receives the adapted model and
    `privacy.json`, and nothing else. Mistakes raise ValueError or OSError before the slow work starts, and
    so does a run that would overspend. A `ledger` is charged after that work, before anything is written.
    """
    folder, out, options = Path(images), Path(out), AdaptOptions(**settings)
    ledger_options = LedgerOptions(
        ledger=ledger, budget=budget, budget_delta=budget_delta, skip_spent=skip_spent, copies=copies
    )
    ledger_options.require_guarantee(options.price is not None)
    _check_outputs(out, model=model, predictions=predictions, report=report, ledger=ledger)
    paths = discovery.find(folder)
    records = discovery.of_people(paths, folder) if options.group_by else discovery.of_images(paths, folder)
    if options.fisher_images is not None:
        _check_disjoint(paths, discovery.find(Path(options.fisher_images)))
    classifier = load_classifier(model)
    batching.require_readable(paths, classifier, folder)
    parent = earlier_runs.read(model, options.unit) if options.price else None
    ledger_options.require_guarantee(parent is None or parent.private)
    admission = _admit(records, ledger_options, options)
    records = [
        record._replace(admitted=admitted)
        for record, admitted in zip(records, admission.admitted, strict=True)
    ]
    if parent is not None:
        new_records = earlier_runs.records_are_new(parent, admission, declared=new_records, model=model)

    adapter = options.adapter_for(classifier, len(records))
    assert adapt_options.price_of(adapter.privacy) == options.price  # the charge matches the noise
    batch_size, window = options.read_size_and_window(classifier, adapter.privacy)
    loop = AdaptLoop(adapter, classifier, folder, options.precision, batch_size, window)
    stream = batching.shuffled(records, options.insecure_seed)
    state = loop.over_people(stream) if options.group_by else loop.over_images(stream)

    files.require_new(out)  # again, so that a name taken or a disk filled during the work costs no budget
    privacy = admission.charge(options.record(adapter))
    if parent is not None:
        privacy = chains.composed(parent, privacy, new_records=new_records)
    with paid_for(privacy):
        with files.staged(out) as draft:
            classifier.save(adapter.merge(classifier.params, state), draft)
            privacy.write(draft)
        if predictions is not None:
            files.write_csv(Path(predictions), Prediction._fields, loop.predictions)
        if report is not None:
            stream_plot.write(Path(report), loop.predictions)
    return Adaptation(privacy.to_dict(), loop.predictions, len(records))


def _check_outputs(
    out: Path,
    *,
    model: str | Path,
    predictions: str | Path | None,
    report: str | Path | None,
    ledger: str | Path | None,
) -> None:
    """Raises unless every output can be written, and none that is sensitive would be shared with a model."""
    files.require_new(out)
    if predictions is not None:
        files.require_new(Path(predictions))
    if report is not None:
        figures.require_possible(Path(report))
    files.require_apart(out, predictions, report, ledger)
    if Path(model, privacy_record.FILE_NAME).is_file():  # it is an earlier output, and may be shared too
        files.require_apart(Path(model), predictions, report, ledger)


def _check_disjoint(protected: Sequence[Path], public: Sequence[Path]) -> None:
    in_protected, in_public = set(protected), set(public)
    for group in discovery.copies([*protected, *public]):
        if in_protected.intersection(group) and in_public.intersection(group):
            raise ValueError(f"{group[0]} is also among the --fisher-images, which are used without noise")


def _admit(records: Sequence[Record], ledger_options: LedgerOptions, options: AdaptOptions) -> Admission:
    if ledger_options.ledger is None:  # with a ledger, a copy stops the run
        _warn_of_copies(records)
    admission = ledger_options.admit(
        [record.id for record in records],
        command="adapt",
        unit=options.unit,
        price=options.price,
        delta=options.delta,
        files=((record.id, path) for record in records for path in record.paths),
    )
    if not any(admission.admitted):
        raise ValueError(
            "no record can afford this run, and adapting to none would only add noise to the model"
        )
    return admission


def _warn_of_copies(records: Sequence[Record]) -> None:
    """Only warns, because the reported epsilon must never depend on the images' content."""
    record_of = {path: index for index, record in enumerate(records) for path in record.paths}
    for group in discovery.copies(list(record_of)):
        if len({record_of[path] for path in group}) > 1:
            shown = ", ".join(map(str, group[:5]))
            messages.warn(f"{len(group)} copies of one image count as separate records: {shown}")
