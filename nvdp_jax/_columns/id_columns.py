"""Whom each row of a release belongs to, and so which rows it may use."""

import collections
import dataclasses
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from _dp_io import checks, record_ids
from _dp_io.tables import reading
from accounting._shared import Admission, Cost, LedgerOptions, Price

_OUTCOME = "and each releases a noised placeholder"


@dataclasses.dataclass(frozen=True)
class IdOptions:
    """The options of `Model.release` that identify rows, under the same names."""

    ledger_options: LedgerOptions
    _: dataclasses.KW_ONLY
    id_column: str | None
    group_by: str | None
    max_rows: int | None

    def __post_init__(self) -> None:
        if self.max_rows is not None and self.group_by is None:
            raise ValueError("--max-rows needs --group-by, the column that names each row's person")
        if self.group_by is not None:
            rows = 1 if self.max_rows is None else checks.integer("--max-rows", self.max_rows)
            checks.store(self, max_rows=rows)
        if self.id_column is not None and self.group_by is not None:
            raise ValueError("with --group-by a row is known by its person; leave out --id-column")
        if self.id_column is not None and self.ledger_options.ledger is None:
            raise ValueError("--id-column needs a --ledger; ids never go into a release")

    def admit(
        self,
        table: reading.Table,
        columns: Sequence[str],
        *,
        labels: Sequence[str] = (),
        kind: str,
        cost: Cost,
        delta: float,
    ) -> Admission:
        """Which rows may be released. `cost` is that of one row or one person.

        `labels` are the label columns, and `kind` is what a row holds: a text, a clip or a vector.
        """
        if self.group_by is None and self.ledger_options.ledger is None:
            return Admission([True] * len(table))
        column = self.group_by or self.id_column
        if column and record_ids.canonical_column(column) in map(record_ids.canonical_column, labels):
            raise ValueError(f"the column '{column}' holds the labels, but an id must be public")
        if kind == "vector" and record_ids.canonical_column(column or "") == record_ids.canonical_column(
            columns[0]
        ):
            raise ValueError(f"the column '{column}' holds the vectors, but an id must be public")
        clips = _clips(table, columns[0]) if kind == "clip" else []
        ids = self._ids(table, table.texts(columns) if kind == "text" else (), clips)
        reading.warn_of_gaps(ids, f"have no id, {_OUTCOME}")
        kept = [id_ is not None for id_ in ids]
        if self.max_rows is not None:
            kept = list(_within_max_rows(ids, self.max_rows))
            reading.warn_of_rows(
                [id_ is not None and not keep for id_, keep in zip(ids, kept, strict=True)],
                f"come after a person's first {self.max_rows} (--max-rows), {_OUTCOME}",
            )
        # A person pays the same for any number of rows, but a row's id pays each time that it appears.
        records = ids if self.group_by is None else list(dict.fromkeys(ids))
        admission = self.ledger_options.admit(
            records,
            command="release",
            unit="row" if self.group_by is None else "person",
            price=Price(cost),
            delta=delta,
            id_column=column or "path",
            files=((id_, clip) for id_, clip in zip(ids, clips, strict=False) if id_ and clip),
        )
        affordable = dict(zip(records, admission.admitted, strict=True))
        admitted = [keep and affordable[id_] for id_, keep in zip(ids, kept, strict=True)]
        return dataclasses.replace(admission, admitted=admitted)

    def one_row_each(self, table: reading.Table, columns: Sequence[str], *, kind: str) -> bool:
        """Whether every record, be it a row or a person, has one row alone, and its whole epsilon."""
        if self.group_by is None and self.ledger_options.ledger is None:
            return True
        clips = _clips(table, columns[0]) if kind == "clip" else []
        ids = [id_ for id_ in self._ids(table, (), clips) if id_ is not None]
        return self.max_rows in (None, 1) and len(set(ids)) == len(ids)

    def _ids(
        self, table: reading.Table, texts: Sequence[tuple[str, ...] | None], clips: Sequence[Path | None]
    ) -> list[str | None]:
        """Each row's canonical id, or None if it has none."""
        if self.group_by is None:
            column, option = self.id_column, "--id-column"
        else:
            column, option = self.group_by, "--group-by"
        if column is not None:
            cells = table.cells(column, option=option)
        elif clips:
            cells = [_id_of_clip(clip, table.folder) if clip else None for clip in clips]
        else:
            raise ValueError("a ledger needs a public id for each row; give --id-column or --group-by")
        ids = [record_ids.canonical(cell or "") or None for cell in cells]
        if not any(ids):
            raise ValueError(f"no row of {table.name} has an id; check {option}")
        if any(texts) and all(cell in text for cell, text in zip(cells, texts, strict=True) if text):
            raise ValueError(f"{option} names the texts themselves, but an id must be public")
        return ids


def _clips(table: reading.Table, column: str) -> list[Path | None]:
    return [
        None if cell is None else table.folder / cell for cell in table.paths(column, option="--audio-column")
    ]


def _id_of_clip(clip: Path, folder: Path) -> str:
    """A clip's path from the table's folder; for one elsewhere, its whole path."""
    clip, folder = (Path(os.path.normpath(path.absolute())) for path in (clip, folder))
    return (clip.relative_to(folder) if clip.is_relative_to(folder) else clip).as_posix()


def _within_max_rows(ids: Sequence[str | None], max_rows: int) -> Iterator[bool]:
    """For each row, whether it is among the first `max_rows` of its person."""
    seen: collections.Counter[str | None] = collections.Counter()
    for id_ in ids:
        seen[id_] += 1
        yield id_ is not None and seen[id_] <= max_rows
