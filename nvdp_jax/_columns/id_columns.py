"""Whom each row of a release belongs to, and so which rows it may use."""

import collections
import dataclasses
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from _dp_io import checks, record_ids
from _dp_io.tables import reading
from accounting._shared import Claim, Cost, Price, Terms

_FATE = "and each releases a noised fixed point"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Owners:
    """The options of `Model.release` that identify rows, under the same names."""

    terms: Terms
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
        if self.id_column is not None and self.terms.ledger is None:
            raise ValueError("--id-column needs a --ledger; ids never go into a release")

    def admit(
        self,
        table: reading.Table,
        columns: Sequence[str],
        *,
        labels: str | None = None,
        audio: bool,
        cost: Cost,
        delta: float,
    ) -> tuple[list[bool], Claim | None]:
        """Which rows may be released, and the claim to charge. `cost` is that of one row or one person."""
        if self.group_by is None and self.terms.ledger is None:
            return [True] * len(table.rows), None
        column = self.group_by or self.id_column
        if column and labels and record_ids.canonical_column(column) == record_ids.canonical_column(labels):
            raise ValueError(f"the column '{column}' holds the labels, but an id must be public")
        clips = _clips(table, columns[0]) if audio else []
        names = self._names(table, () if audio else table.texts(columns), clips)
        reading.warn_of_gaps(names, f"have no id, {_FATE}")
        kept = [name is not None for name in names]
        if self.max_rows is not None:
            kept = list(_first(names, self.max_rows))
            reading.warn_of_rows(
                [name is not None and not keep for name, keep in zip(names, kept, strict=True)],
                f"come after a person's first {self.max_rows} (--max-rows), {_FATE}",
            )
        if self.terms.ledger is None:
            return kept, None
        # A person pays the same for any number of rows, but a row's id pays each time that it appears.
        records = names if self.group_by is None else list(dict.fromkeys(names))
        claim = Claim(
            self.terms,
            command="release",
            unit="row" if self.group_by is None else "person",
            price=Price(cost),
            delta=delta,
            records=records,
            id_column=column or "path",
            files=((name, clip) for name, clip in zip(names, clips, strict=False) if name and clip),
        )
        admitted = dict(zip(records, claim.admitted, strict=True))
        return [keep and admitted[name] for name, keep in zip(names, kept, strict=True)], claim

    def _names(
        self, table: reading.Table, texts: Sequence[tuple[str, ...] | None], clips: Sequence[Path | None]
    ) -> list[str | None]:
        column, option = (
            (self.id_column, "--id-column") if self.group_by is None else (self.group_by, "--group-by")
        )
        if column is not None:
            cells = table.cells(column, option=option)
        elif clips:
            cells = [_within(clip, table.folder) if clip else None for clip in clips]
        else:
            raise ValueError("a ledger needs a public id for each text; give --id-column or --group-by")
        names = [(cell and record_ids.canonical(cell)) or None for cell in cells]
        if not any(names):
            raise ValueError(f"no row of {table.name} has an id; check {option}")
        if any(texts) and all(cell in text for cell, text in zip(cells, texts, strict=True) if text):
            raise ValueError(f"{option} names the texts themselves, but an id must be public")
        return names


def _clips(table: reading.Table, column: str) -> list[Path | None]:
    return [
        None if cell is None else table.folder / cell for cell in table.paths(column, option="--audio-column")
    ]


def _within(clip: Path, folder: Path) -> str:
    """A clip's path from the table's folder; for one elsewhere, its whole path."""
    clip, folder = (Path(os.path.normpath(path.absolute())) for path in (clip, folder))
    return (clip.relative_to(folder) if clip.is_relative_to(folder) else clip).as_posix()


def _first(names: Sequence[str | None], most: int) -> Iterator[bool]:
    seen: collections.Counter[str | None] = collections.Counter()
    for name in names:
        seen[name] += 1
        yield name is not None and seen[name] <= most
