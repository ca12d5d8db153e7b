"""Adapting a checkpoint to a folder of images, and saving it with its privacy record."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from _dp_io import figures, files, messages, privacy_record
from _dp_io.files import require_apart
from accounting._shared import Admission, LedgerOptions, chains, paid_for
from tta_jax._commands import adapt_options, earlier_runs, predicting, stream_plot
from tta_jax._commands.adapt_loop import Stream
from tta_jax._commands.adapt_options import Settings
from tta_jax._commands.predicting import Prediction
from tta_jax._images import batching, discovery
from tta_jax._images.discovery import Record
from tta_jax.models import _precision
from tta_jax.models._classifier import load_classifier


@dataclasses.dataclass(frozen=True)
class Adaptation:
    """What `adapt_folder` did. `predictions` are in stream order, and are not private."""

    privacy: dict[str, Any]
    predictions: list[Prediction]
    records: int  # images, or people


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
    folder, out, chosen = Path(images), Path(out), Settings(**settings)
    ledger_options = LedgerOptions(
        ledger=ledger, budget=budget, budget_delta=budget_delta, skip_spent=skip_spent, copies=copies
    )
    ledger_options.require_guarantee(chosen.price is not None)
    for path in (out, predictions, report):
        if path is not None:
            files.require_new(Path(path))
    require_apart(out, predictions, report, ledger)
    if Path(model, privacy_record.FILE_NAME).is_file():  # it is an earlier output, and may be shared too
        require_apart(Path(model), predictions, report, ledger)
    if report is not None:
        figures.require_possible(Path(report))
    paths = discovery.find(folder)
    records = (discovery.of_people if chosen.group_by else discovery.of_images)(paths, folder)
    if chosen.fisher_images is not None:
        _check_disjoint(paths, discovery.find(Path(chosen.fisher_images)))
    classifier = load_classifier(model)
    batching.require_readable(paths, classifier, folder)
    parent = earlier_runs.read(model, chosen.unit) if chosen.price else None
    ledger_options.require_guarantee(parent is None or parent.private)
    admission = _admit(records, ledger_options, chosen)
    records = [
        record._replace(admitted=admitted)
        for record, admitted in zip(records, admission.admitted, strict=True)
    ]
    new_records = parent is not None and earlier_runs.records_are_new(
        parent, admission, declared=new_records, model=model
    )

    adapter = chosen.adapter_for(classifier, len(records))
    assert adapt_options.price_of(adapter.privacy) == chosen.price  # what is claimed is what is drawn
    online: list[Prediction] = []
    pieces = chosen.pieces(classifier)
    size = chosen.batch_size // pieces
    if chosen.method == "default" and adapter.privacy:  # its steps are set for windows of this size
        size = min(size, adapter.privacy.batch_size)
    stream = Stream(
        adapter,
        classifier,
        _precision.cast(classifier.params, chosen.precision),
        size,
        chosen.batches_per_update * pieces,
        lambda paths, readable, logits: online.extend(
            predicting.from_logits(paths, readable, logits, classifier.labels, folder)
        ),
    )
    state = (stream.of_people if chosen.group_by else stream.of_images)(
        batching.shuffled(records, chosen.insecure_seed)
    )

    files.require_new(out)  # again, so that a name taken or a disk filled during the work costs no budget
    record = admission.charge(chosen.record(adapter))
    record = chains.composed(parent, record, new_records=new_records) if parent else record
    with paid_for(record):
        with files.staged(out) as draft:
            classifier.save(adapter.merge(classifier.params, state), draft)
            record.write(draft)
        if predictions is not None:
            predicting.write(Path(predictions), online)
        if report is not None:
            stream_plot.write(Path(report), online)
    return Adaptation(record.to_dict(), online, len(records))


def _check_disjoint(protected: Sequence[Path], public: Sequence[Path]) -> None:
    in_protected, in_public = set(protected), set(public)
    for group in discovery.copies([*protected, *public]):
        if in_protected.intersection(group) and in_public.intersection(group):
            raise ValueError(f"{group[0]} is also among the --fisher-images, which are used without noise")


def _admit(records: Sequence[Record], ledger_options: LedgerOptions, chosen: Settings) -> Admission:
    if ledger_options.ledger is None:  # a ledger stops the run at a copy
        _warn_of_copies(records)
    admission = ledger_options.admit(
        [record.id for record in records],
        command="adapt",
        unit=chosen.unit,
        price=chosen.price,
        delta=chosen.delta,
        files=((record.id, path) for record in records for path in record.paths),
    )
    if not any(admission.admitted):
        raise ValueError(
            "no record can afford this run, and adapting to none would only add noise to the model"
        )
    return admission


def _warn_of_copies(records: Sequence[Record]) -> None:
    """Tells the operator, and only the operator: the reported epsilon never depends on content."""
    slots = {path: slot for slot, record in enumerate(records) for path in record.paths}
    for group in discovery.copies(list(slots)):
        if len({slots[path] for path in group}) > 1:
            shown = ", ".join(map(str, group[:5]))
            messages.warn(f"{len(group)} copies of one image count as separate records: {shown}")
