"""Which of a command's records may be used, checked before any slow work."""

from collections.abc import Sequence

from _dp_io import messages
from accounting._shared import Admission, LedgerOptions, Price
from tta_jax._images import stored
from tta_jax._images.image_set import ImageSet, Record


def admit(
    images: ImageSet, ledger: LedgerOptions, *, command: str, unit: str, price: Price | None, delta: float
) -> tuple[Admission, list[Record]]:
    """What to charge after the work, and the records, each marked as admitted or not. It spends nothing."""
    if ledger.ledger is None:  # with a ledger, a copy stops the run
        _warn_of_copies(images.records)
    admission = ledger.admit(
        [record.id for record in images.records],
        command=command,
        unit=unit,
        price=price,
        delta=delta,
        files=((record.id, path) for record in images.records for path in record.paths),
        id_column=images.id_column,
    )
    if not any(admission.admitted):
        raise ValueError("no record can afford this run, and without any it would give only noise")
    marks = zip(images.records, admission.admitted, strict=True)
    return admission, [record._replace(admitted=admitted) for record, admitted in marks]


def _warn_of_copies(records: Sequence[Record]) -> None:
    """Only warns, because the reported epsilon must never depend on the images' content."""
    record_of = {path: index for index, record in enumerate(records) for path in record.paths}
    for group in stored.copies(record_of):
        if len({record_of[path] for path in group}) > 1:
            shown = ", ".join(map(str, group[:5]))
            messages.warn(f"{len(group)} copies of one image count as separate records: {shown}")
