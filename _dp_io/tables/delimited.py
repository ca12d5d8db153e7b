"""The header and rows of a CSV or TSV file.

Only the file's name, its header and the `quoting` option decide how rows are split. The content of a row can
cause a warning or a refusal, but never another reading of the other rows.
"""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from _dp_io import messages
from _dp_io.tables import headers, splitting
from _dp_io.tables.headers import IsHeader, filled
from _dp_io.tables.splitting import BACKSLASH, NONE, STANDARD, Dialect, Record

_SEPARATORS = ",;\t"
_QUOTED_CELL = re.compile(r'\s*"([^"]|"")*"\s*')


class Header(NamedTuple):
    line: int  # counting from 0
    dialect: Dialect
    cells: list[str]

    def lines_up_with(self, cells: Sequence[str]) -> bool:
        """Whether `cells` has one for each named column, and nothing beyond the header's last."""
        return not filled(self.cells[len(cells) :]) and not filled(cells[len(self.cells) :])


class Delimited:
    """A CSV or TSV file's text. `quoting` is one of `splitting.QUOTINGS`, or None to go by the header."""

    def __init__(self, path: Path, text: str, *, quoting: str | None) -> None:
        self._path, self._lines, self._quoting = path, splitting.lines_of(text), quoting
        # A header of one column fits any separator, so those that the suffix implies are tried first.
        self._expected = "\t" if path.suffix.lower() == ".tsv" else ",;"
        self._separators = list(dict.fromkeys(self._expected + _SEPARATORS))

    def header(self, fits: IsHeader) -> Header:
        """The first line whose cells `fits` accepts, or else the first line that is not empty."""
        found = [
            header
            for line in range(min(len(self._lines), headers.WITHIN))
            for separator in self._separators
            if fits((header := self._as_header(line, separator)).cells)
        ]
        if not found:
            return self._first_line()
        self._check_title(found[0], only_fit=found[0].line == found[-1].line)
        return found[0]

    def rows(self, header: Header) -> list[dict[str, str]]:
        """The rows under `header`. One whose cells do not line up with it keeps its place, and is empty."""
        width, (separator, quoting) = len(header.cells), header.dialect
        tabs = separator == "\t"
        if tabs and self._quoting is None:
            if quoting == NONE:
                self._check_bare_quotes(header)
            else:
                self._check_backslashes(header)
        # A spreadsheet that separates by semicolons saves a single column with its commas unquoted.
        dialect = Dialect(separator if tabs or width > 1 else splitting.NO_SEPARATOR, quoting)
        records = splitting.read_all(self._lines, header.line, dialect)
        if broken := next((record for record in records if record.malformed), None):
            raise ValueError(  # a stray quote hides where rows end, so their number and order are unknown
                f"the row at line {broken.start + 1} of {self._path} is not valid CSV: a quoted cell is not "
                "closed, or has a single quote mark inside. Mend it, or give --quoting none if quote marks "
                'are part of the texts, or --quoting backslash if they are written as \\"'
            )
        rows = [self._without_row_name(record, header) for record in records[1:]]
        # In a table of one column, a blank line is how an empty text is written.
        rows = [cells for cells in rows if width == 1 or len(cells) > 1 or filled(cells)]
        self._check_shapes(header, rows)
        # With cells too few or too many, nothing says which cell is the text.
        return [
            dict(zip(header.cells, row, strict=False)) if header.lines_up_with(row) else {} for row in rows
        ]

    def _without_row_name(self, record: Record, header: Header) -> list[str]:
        """R's write.table starts each row with a quoted name, usually its number, that has no header."""
        cells = record.cells
        named = (
            len(cells) == len(header.cells) + 1
            and header.dialect.separator == "\t"
            and all(self._lines[line].startswith('"') for line in (header.line, record.start))
            and (cells[0].isdigit() or not header.lines_up_with(cells))  # or the row only ends in a tab
        )
        return cells[1:] if named else cells

    def _as_header(self, line: int, separator: str) -> Header:
        plain_tsv = separator == self._expected == "\t" and not self._is_quoted(line)
        dialect = Dialect(separator, self._quoting or (NONE if plain_tsv else STANDARD))
        top = self._lines[: line + headers.WITHIN]
        return Header(line, dialect, splitting.read_one(top, line, dialect, strict=False).cells)

    def _is_quoted(self, line: int) -> bool:
        """Whether a tab-separated line has a cell in quotes."""
        return any(map(_QUOTED_CELL.fullmatch, self._lines[line].split("\t")))

    def _first_line(self) -> Header:
        line = next((line for line, text in enumerate(self._lines) if text.strip()), None)
        if line is None:
            raise ValueError(f"{self._path} has no rows")
        present = (separator for separator in self._separators if separator in self._lines[line].strip())
        return self._as_header(line, next(present, self._expected[0]))

    def _check_title(self, header: Header, *, only_fit: bool) -> None:
        own = header.dialect.separator
        separators = own if own in self._expected else own + self._expected
        above = [
            max(filled(self._as_header(line, separator).cells) for separator in separators)
            for line in range(header.line)
        ]
        headers.check_title(self._path, above, filled(header.cells), only_fit=only_fit)

    def _check_bare_quotes(self, header: Header) -> None:
        """Under an unquoted TSV header, quote marks may be text, as in GLUE, or quoting, as from pandas.

        Raises if the two readings give other rows or columns, and warns if only the texts differ.
        """
        plain = splitting.read_all(self._lines, 0, header.dialect)
        quoted = splitting.read_all(self._lines, header.line, Dialect("\t", STANDARD))
        all_well_formed = not any(record.malformed for record in quoted)

        def is_ambiguous(record: Record) -> bool:
            lines = [line.cells for line in plain[record.start : record.stop]]
            if record.malformed or (len(lines) == 1 and len(lines[0]) == len(record.cells)):
                return False
            if len(header.cells) == 1 or not all(map(header.lines_up_with, lines)):
                return all_well_formed or header.lines_up_with(record.cells)
            # Each line is a whole row by itself. In GLUE, two bare quotes pair up in this way by chance.
            return all_well_formed and header.lines_up_with(record.cells)

        choice = (
            "give --quoting standard if pandas, R or a spreadsheet wrote the file, "
            "or --quoting none if quote marks are part of the texts"
        )
        if joined := next(filter(is_ambiguous, quoted), None):
            raise ValueError(
                f"line {joined.start + 1} of {self._path} seems to have a quoted cell that holds a line "
                f"break or a tab, so the rows can be read in two ways; {choice}"
            )
        if all_well_formed and (enclosed := next((r for r in quoted if self._is_quoted(r.start)), None)):
            messages.warn(
                f"line {enclosed.start + 1} of {self._path} has a cell in quotes, and the quote marks "
                f"are read as part of its text; {choice}"
            )

    def _check_backslashes(self, header: Header) -> None:
        """In a quoted TSV, \\" may be R's escaped quote mark, or a backslash at the end of a cell."""
        for line in range(header.line, len(self._lines)):
            if '\\"' in self._lines[line]:
                raise ValueError(
                    f'line {line + 1} of {self._path} has \\", which can be read in two ways; give --quoting '
                    f"{BACKSLASH} if it stands for a quote mark, as R's write.table writes it, "
                    f"or else --quoting {STANDARD}"
                )

    def _check_shapes(self, header: Header, rows: Sequence[list[str]]) -> None:
        width, separator = len(header.cells), header.dialect.separator
        if len(rows) > 1 and all(len(row) == width + 1 and not header.lines_up_with(row) for row in rows):
            raise ValueError(
                f"every row of {self._path} has one more cell than its header; add the missing name to the "
                "header. If R wrote the file, that is the first column, which holds the row names"
            )

        def holds_rows(cells: list[str]) -> bool:
            lines = separator.join(cells).splitlines()
            return len(lines) > 1 and all(line.count(separator) == width - 1 for line in lines)

        if width > 1 and (merged := [row for row, cells in enumerate(rows) if holds_rows(cells)]):
            messages.warn(
                f"row {merged[0]} of {self._path} holds lines that look like rows ({len(merged)} such in "
                "all), and they count as one. If they are rows, end every line as the header ends, and "
                "remove stray quotes or give --quoting none"
            )
