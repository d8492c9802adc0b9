"""CSV and TSV, as spreadsheets and scripts write them."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice, pairwise

from nanocapo.errors import UserError, warn

_TITLE_LINES = 10  # that may stand above the header
_TOTAL = re.compile(r"(?i)(grand |sub)?(totals?|sum|count|average|mean):?")
_FIGURE = re.compile(r"[\d\s.,%$€£+-]*")

Lines = Iterable[tuple[int, str]]


def table_rows(
    lines: Lines, name: str, is_column: Callable[[str], bool], limit: int
) -> Iterator[tuple[str, list[str], list[str]]]:
    """Each row's place, the header, and its cells. Titles, repeated headers and a total are no rows."""
    csv.field_size_limit(limit)
    lines = iter(lines)
    top = list(islice(lines, _TITLE_LINES))
    hint = re.fullmatch(r"sep=([\t,;|])\s*", top[0][1])  # Excel's way to name the delimiter
    skipped = _header_place([line for _, line in top], is_column, first=1 if hint else 0)
    if skipped >= len(top):
        return
    start, header_line = top[skipped]
    delimiter = hint[1] if hint else _delimiter(header_line)

    texts: Iterable[str] = (line for _, line in chain(top[skipped:], lines))
    if delimiter == "\t":
        texts = _with_stray_quotes_escaped(texts, header_line.count("\t"))
    records = _records(texts, delimiter, name, start)
    _, header = next(records, ("", []))
    header = [cell.strip() or f"column_{number}" for number, cell in enumerate(header[: _filled(header)], 1)]

    for (where, cells), (following, _) in pairwise(chain(records, [("", [])])):
        if [cell.strip().lower() for cell in cells[: _filled(cells)]] == [cell.lower() for cell in header]:
            continue
        if not following and _is_total(cells):
            warn(f"{where} is a total, and is left out")
        elif _filled(cells) > len(header) or len(cells) < len(header):
            raise UserError(
                f"{where} has {len(cells)} cells, but the header has {len(header)}; put the column "
                f"names on the first line, and quote text that holds {delimiter!r} or a line break"
            )
        else:
            yield where, header, cells


def _delimiter(header: str) -> str:
    """By the header alone, since prose is full of commas."""
    return max(",\t;|", key=re.sub(r'"[^"]*"', "", header).count)


def _header_place(top: list[str], is_column: Callable[[str], bool], first: int) -> int:
    """The first line that names a column we know; failing that, the first line."""
    for place in range(first, len(top)):
        cells = top[place].split(_delimiter(top[place]))
        known = sum(is_column(cell.strip().strip('"')) for cell in cells)
        filled = sum(bool(cell.strip()) for cell in cells)
        if known >= 2 or (known and filled >= 2 and place == first):
            return place
    return first


def _records(texts: Iterable[str], delimiter: str, name: str, start: int) -> Iterator[tuple[str, list[str]]]:
    reader = csv.reader(texts, delimiter=delimiter, skipinitialspace=True, strict=True)
    number = start
    try:
        for cells in reader:
            if _filled(cells):
                yield f"{name}:{number}", cells
            number = start + reader.line_num
    except csv.Error as error:
        fix = "quote the whole cell, and double each quote inside it"
        raise UserError(f"{name}:{number} is not valid CSV ({error}); {fix}") from None


def _with_stray_quotes_escaped(texts: Iterable[str], tabs: int) -> Iterator[str]:
    """Most TSV is written with no quoting, so a cell may begin with a `"` that it never closes.

    A cell that really goes on below is told apart by its next line, which is not a whole row.
    """
    for line, following in pairwise(chain(texts, ["\t" * tabs])):
        if '"' in line and line.count("\t") == tabs <= following.count("\t"):
            try:
                next(csv.reader([line], delimiter="\t", skipinitialspace=True, strict=True))
            except csv.Error:
                escaped = io.StringIO()
                csv.writer(escaped, delimiter="\t").writerow(line.rstrip("\r\n").split("\t"))
                line = escaped.getvalue()
        yield line


def _filled(cells: list[str]) -> int:
    """How many there are, up to the last that is not empty."""
    count = len(cells)
    while count and not cells[count - 1].strip():
        count -= 1
    return count


def _is_total(cells: list[str]) -> bool:
    label, *rest = [cell.strip() for cell in cells if cell.strip()]
    return bool(_TOTAL.fullmatch(label)) and all(map(_FIGURE.fullmatch, rest))
