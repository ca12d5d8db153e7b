"""A table that lists image files, and may give each one's class and person."""

import os
import posixpath
from collections.abc import Sequence
from pathlib import Path

from _dp_io import messages, record_ids
from _dp_io.tables import reading
from tta_jax._images.stored import File

_PATH_COLUMNS = ("path", "file", "filename", "file_name", "filepath", "file_path", "image_path", "image")
# How R, SQL, pandas and spreadsheets write a missing value.
_NOBODY = frozenset({"", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "\\N", "None"})


class PathTable:
    """Its `files` come in the table's order, each name once, whether or not the file exists."""

    def __init__(self, path: Path, *, path_column: str | None, quoting: str | None) -> None:
        choices = [[name] for name in (_PATH_COLUMNS if path_column is None else [path_column])]
        self._table = table = reading.read(path, quoting=quoting, columns=choices)
        (column,) = table.first_of(choices, repr(choices[0][0]), option="--path-column")
        cells = table.paths(column, option="--path-column")
        homes = [
            f"{home.as_posix().rstrip('/')}/" for home in (table.folder.absolute(), table.folder.resolve())
        ]
        self._name_in_row = [cell and _name_of(cell, homes) for cell in cells]
        self.files = [File(table.folder, name) for name in dict.fromkeys(self._name_in_row) if name]
        if not self.files:
            raise ValueError(f"no row of {path} has a path in the column {column!r}; check --path-column")
        reading.warn_of_gaps(cells, f"of {path} have no path or the wrong number of cells, and are left out")
        if repeats := len(cells) - cells.count(None) - len(self.files):
            messages.warn(f"{repeats} rows of {path} repeat an earlier row's path; each file is used once")

    def has(self, column: str) -> bool:
        return self._table.has(column)

    def require_whole_rows(self) -> None:
        """Otherwise a comma in a diagnosis, say, would change the number of records, which is public."""
        if damaged := self._table.damaged_rows():
            raise ValueError(
                f"row {damaged[0]} of {self._table.name} (counting from 0) is damaged or has the wrong "
                "number of cells; mend it or remove it"
            )

    def labels(self, column: str) -> list[str]:
        """Each file's cell, which may be empty."""
        cells = [cell or "" for cell in self._table.cells(column, option="--label-column")]
        return self._one_for_each_file(cells, "labels", "give it one row, and join several labels with +")

    def ids(self, column: str) -> list[str]:
        """Each file's cell, spelt as ids are."""
        cells = [record_ids.canonical(cell or "") for cell in self._table.cells(column, option="--group-by")]
        return self._one_for_each_file(cells, "people", "a file can belong to only one")

    def people(self, column: str) -> list[str]:
        """Each file's person. A file without one may be anybody's, who would then count twice."""
        people = self.ids(column)
        for file, person in zip(self.files, people, strict=True):
            if person in _NOBODY:
                raise ValueError(
                    f"{file.name!r} belongs to nobody: its {column!r} in {self._table.name} is "
                    f"{repr(person) if person else 'empty'}. Fill it in, or remove the row"
                )
        return people

    def _one_for_each_file(self, cells: Sequence[str], what: str, advice: str) -> list[str]:
        found: dict[str, str] = {}
        for name, cell in zip(self._name_in_row, cells, strict=True):
            if name and (first := found.setdefault(name, cell)) != cell:
                raise ValueError(
                    f"{self._table.name} lists {name!r} under two {what}, {first!r} and {cell!r}; {advice}"
                )
        return list(found.values())


def _name_of(cell: str, homes: Sequence[str]) -> str:
    """The name that the file would have if the table's folder were searched; its path if it is elsewhere."""
    name = posixpath.normpath(cell.replace("\\", "/"))
    if os.path.isabs(name):  # noqa: PTH117 (a Path for each of a million rows is slow)
        return next((name.removeprefix(home) for home in homes if name.startswith(home)), name)
    return name
