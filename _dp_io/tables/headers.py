"""Telling a header from a title above it, in text files and spreadsheets alike."""

from collections.abc import Callable, Sequence

WITHIN = 20  # lines

IsHeader = Callable[[Sequence[str]], bool]  # whether a line's cells name the columns in use


def filled(cells: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def check_title(table: object, above: Sequence[int], width: int, *, only_fit: bool) -> None:
    """Raises ValueError if a line above the header has as many filled cells, and so could be the real one.

    The header would then be a row of data that happens to hold the columns' names, and one person's row would
    decide how all the others are read. `above` and `width` count the filled cells of the lines above and of
    the header. `only_fit` says that no other line holds those names.
    """
    wide = [line for line, count in enumerate(above) if count >= width]
    # A title is as wide as the header of one column, so width cannot tell them apart. If the header is the
    # only line that fits, it is accepted there or after a blank line: changing one row can then get the
    # file refused, but can never move the header.
    if wide and not (only_fit and (width == 1 or not above[-1])):
        raise ValueError(
            f"the header of {table} could be line {wide[0] + 1} or line {len(above) + 1}; "
            "remove what stands above the header, or name one of its columns"
        )
