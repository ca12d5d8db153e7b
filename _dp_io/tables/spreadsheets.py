"""The header and rows of the one sheet of a workbook that holds the table."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from _dp_io import extras, messages
from _dp_io.tables import cell_text, headers
from _dp_io.tables.columns import Columns, Listed
from _dp_io.tables.headers import IsHeader

Sheet = Sequence[Sequence[Any]]  # rows of one length


def read(path: Path, is_header: IsHeader) -> Columns:
    sheet = _chosen(path, _visible_sheets(path), is_header)
    if fits := _lines_that_fit(sheet, is_header):
        *above, width = (headers.filled(_texts(row)) for row in sheet[: fits[0] + 1])
        headers.check_title(path, above, width, only_fit=len(fits) == 1)
        line = fits[0]
    else:
        line = next(line for line, row in enumerate(sheet) if any(_texts(row)))
    rows = sheet[line + 1 :]
    if rows and any(any(_texts(row)) for row in sheet[:line]):
        messages.warn(f"the header of {path} is line {line + 1}; what is above is skipped")
    return Columns(_texts(sheet[line]), len(rows), lambda index: Listed([row[index] for row in rows]))


def _visible_sheets(path: Path) -> dict[str, Sheet]:
    """Those that are not empty, by name."""
    calamine = extras.load("python_calamine", extra="excel", needed_for="reading a spreadsheet")
    with path.open("rb") as file:
        try:
            workbook = calamine.CalamineWorkbook.from_filelike(file)
            sheets = {
                sheet.name: workbook.get_sheet_by_name(sheet.name).to_python(skip_empty_area=False)
                for sheet in workbook.sheets_metadata
                if sheet.visible == calamine.SheetVisibleEnum.Visible
                and sheet.typ == calamine.SheetTypeEnum.WorkSheet
            }
        except (calamine.CalamineError, OSError) as error:
            raise ValueError(
                f"{path} is damaged, has a password, or is not a spreadsheet: {error}"
            ) from error
    return {name: sheet for name, sheet in sheets.items() if any(any(_texts(row)) for row in sheet)}


def _chosen(path: Path, sheets: dict[str, Sheet], is_header: IsHeader) -> Sheet:
    if not sheets:
        raise ValueError(f"{path} has no rows")
    if len(sheets) == 1:
        return next(iter(sheets.values()))
    fitting = [name for name, sheet in sheets.items() if _lines_that_fit(sheet, is_header)]
    if len(fitting) != 1:
        raise ValueError(
            f"the table in {path} could be on the sheets {', '.join(map(repr, fitting or sheets))}; "
            "name columns that only one of them has, or save that sheet as a file of its own"
        )
    messages.warn(f"only the sheet {fitting[0]!r} of {path} is read, since the others lack its columns")
    return sheets[fitting[0]]


def _lines_that_fit(sheet: Sheet, is_header: IsHeader) -> list[int]:
    return [line for line, row in enumerate(sheet[: headers.WITHIN]) if is_header(_texts(row))]


def _texts(row: Sequence[Any]) -> list[str]:
    return [cell_text.text(cell_text.whole(cell)) or "" for cell in row]
