"""From a path to rows: JSON, JSONL, CSV, TSV or Parquet, compressed or not.

The bytes say what a file is, not its name: published `.jsonl` files turn out to be gzip or tar.gz.
Everything but a whole-file JSON document is streamed.
"""

import csv
import glob
import io
import json
import lzma
import os
import re
import tarfile
import zlib
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, islice, pairwise, tee
from pathlib import Path
from statistics import mode
from typing import Any

import fsspec.compression
import huggingface_hub

from nanocapo.data.toy import toy_file
from nanocapo.errors import UserError, require
from nanocapo.storage import well_formed

Row = dict[str, Any]
Rows = Iterator[tuple[str, Row]]  # each with its place, such as "a.csv: line 4", for messages

MAX_ROW_CHARS = 2**24
MAX_DOCUMENT_CHARS = 2**30  # of a file that is parsed whole; HotpotQA's training set is half of this
MAX_BLANK_CHARS = 2**22  # one after another
MAX_DEPTH = 32

_HUB_PATH = re.compile(r"hf://datasets/([^/]+/[^/@]+)(?:@(refs/[^/]+/[^/]+|[^/]+))?/(.+)")
_COMPRESSIONS = {b"\x1f\x8b\x08": "gzip", b"BZh": "bz2", b"\xfd7z": "xz"}
_UNREADABLE = {
    b"PK\x03\x04": "a zip archive or an Office file; unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "an Office file; save it as CSV",
    b"\x28\xb5\x2f\xfd": "compressed with zstd; unpack it",
    b"%PDF": "a PDF; convert it to text",
    (b"ARROW1", b"\xff\xff\xff\xff"): "an Arrow file; save it as Parquet",
    b"version https://git-lfs": "a Git LFS pointer, not the data; run git lfs pull",
    (b"<!DOCTYPE", b"<!doctype"): "a web page, not the data; download the raw file",
}
_TOTAL = re.compile(r"(?i)\s*(grand |sub)?(totals?|sum|count|average|mean):?(\t[\d\s.,%$€£+-]*)?")


class Cell(str):
    """Text from a CSV, where it may stand for a list, a number or a boolean. In JSON, text is only text."""


def resolve(path: str) -> Path:
    """The local file or folder for a path, an `hf://datasets/` address or a part of the toy world."""
    path = str(path)
    if path.startswith("toy:"):
        return toy_file(path)
    local = _download(path) if "://" in path else Path(os.path.expanduser(path))
    if not path or not local.exists():
        raise UserError(f"{path or 'an empty path'} does not exist; check the path (wildcards do not work)")
    return local


def _download(address: str) -> Path:
    """Into the hub's cache: a corpus is read several times, and must be there offline."""
    if not (match := _HUB_PATH.fullmatch(address.rstrip("/"))):
        raise UserError(f"cannot fetch {address}; give a local path or hf://datasets/owner/name/path")
    repository, revision, inner = match.groups()
    name = glob.escape(inner)  # of a file or a folder
    try:
        root = huggingface_hub.snapshot_download(
            repository, repo_type="dataset", revision=revision, allow_patterns=[name, f"{name}/*"]
        )
    except Exception as error:  # the hub's errors and its HTTP client's share no other base
        raise UserError(f"cannot fetch {address} ({_brief(error)}); check the name and your access") from None
    return Path(root, inner)


def list_files(local: Path) -> list[Path]:
    """The file itself, or every file under a folder that is not hidden, in the same order on every system."""
    if not local.is_dir():
        return [local]
    files = []
    for path in sorted(local.iterdir()):
        if path.name.startswith("."):
            continue
        # An index watches only the corpus's own folders, so it would miss an edit behind a link.
        if path.is_symlink() and not path.is_file():
            raise UserError(f"{path} is a link to a folder or to nothing; remove it, and list its target")
        if path.is_dir() or path.is_file():
            files += list_files(path)
    return files


def column_name(name: str) -> str:
    """`Golden Answers ` and `golden_answers` are one column."""
    return "_".join(name.lower().split())


@contextmanager
def located(place: object) -> Iterator[None]:
    """Put a file or a row in front of any error, so that the code inside need not know where it is."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{place}: {error}") from None


def read_table(path: str, verbatim: bool = False, known: Collection[str] = ("id", "prediction")) -> Rows:
    """Each row of a file, or of a folder of shards. Keys go through `column_name`, unless `verbatim`.

    Columns that are `known` tell a CSV's header from a title above it.
    """
    local = resolve(path)
    empty = True
    for file in list_files(local):
        if file != local and file.stem.upper() == "README":
            continue
        with located(file), _opened(file) as stream:
            is_parquet = stream.peek(4).startswith(b"PAR1")
            for where, row in _parquet_rows(stream) if is_parquet else _text_rows(stream, known):
                if not isinstance(row, dict):
                    raise UserError(f'{where} is not a JSON object; write each row as {{"column": value}}')
                _check_depth(row, where)
                if not verbatim:
                    row = dict(zip(_distinct_names(row, where), row.values()))
                empty = False
                yield f"{file}: {where}", row
    if empty:
        raise UserError(f"{path} has no rows; check the path, or export the file again")


def read_document(file: Path) -> str:
    with located(file), _opened(file) as stream:
        return _whole_text(_lines(stream))


@contextmanager
def _opened(file: Path) -> Iterator[Any]:
    """The file's bytes, out of their compression and their tar archive."""
    try:
        with file.open("rb") as raw:
            compression = _COMPRESSIONS.get(raw.peek(3)[:3])
            stream = fsspec.compression.compr[compression](raw, mode="rb")
            is_tar = tarfile.is_tarfile(stream)
            stream.seek(0)
            if not is_tar:
                yield stream
                return
            # Not fsspec's TarFileSystem, which unpacks a whole archive to list it before the first row.
            with tarfile.open(fileobj=stream, mode="r:") as archive:
                # macOS adds a hidden twin of each file.
                members = (m for m in archive if m.isfile() and not Path(m.name).name.startswith("."))
                if member := next(members, None):
                    yield archive.extractfile(member)
                if not member or any(members):
                    raise UserError("it is a tar archive of several files or none; unpack it")
                stream.read()  # gzip's checksum is at the very end
    except MemoryError:
        raise UserError("it does not fit in memory; split it, or use JSONL") from None
    except (OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError, tarfile.TarError) as error:
        raise UserError(f"cannot read it ({_brief(error)}); check it, or fetch it again") from None


def _parquet_rows(stream: Any) -> Rows:
    arrow = require("pyarrow", "parquet")
    parquet = require("pyarrow.parquet", "parquet")
    if type(stream) is not io.BufferedReader:  # Parquet jumps about, and each jump would decompress afresh
        stream = io.BytesIO(stream.read())
    try:
        batches = parquet.ParquetFile(stream).iter_batches(batch_size=1024, use_threads=False)
        yield from _numbered(row for batch in batches for row in batch.to_pylist())
    except (arrow.ArrowException, ValueError, OverflowError) as error:
        raise UserError(f"it is damaged Parquet ({_brief(error)}); fetch it again") from None


def _numbered(rows: Iterable[Row]) -> Rows:
    for number, row in enumerate(rows, 1):
        yield f"row {number}", row


def _text_rows(stream: Any, known: Collection[str]) -> Rows:
    lines, ahead = tee(_lines(stream))
    filled = filter(None, map(str.strip, ahead))
    first = next(filled, "")
    if first.startswith(("```", "//", "<")):
        raise UserError("it opens with a code fence, a comment or markup, not data; remove it")
    if not first.startswith(("{", "[")):
        return _csv_rows(_csv_records(_short_lines(lines), known))
    # Within one JSON document, only a comma or a closing bracket can follow an object.
    if first.startswith("{") and first.endswith("}") and next(filled, ",")[0] not in ",]}":
        numbered = enumerate(_short_lines(lines), 1)
        return ((f"line {n}", _parse_json(line, n)) for n, line in numbered if line.strip())
    return _numbered(_json_rows(lines))


def _lines(stream: Any) -> Iterator[str]:
    """With their line ends. A line over MAX_ROW_CHARS comes in pieces, so that none can fill the memory."""
    head = stream.peek(32)
    for magic, what in _UNREADABLE.items():
        if head.startswith(magic):
            raise UserError(f"it is {what}")
    # Bad bytes are let through as surrogates and caught below, where their line is known.
    text = io.TextIOWrapper(stream, json.detect_encoding(head), errors="surrogateescape", newline="")
    number = 1
    blank = 0
    while line := text.readline(MAX_ROW_CHARS + 1):
        blank = blank + len(line) if line.isspace() else 0
        if blank > MAX_BLANK_CHARS:
            raise UserError(f"line {number} follows over {MAX_BLANK_CHARS:,} blank characters; remove them")
        if not line.isascii() and well_formed(line) != line:
            raise UserError(f"line {number} is not UTF-8 text; save the file as UTF-8")
        yield line.lstrip("\ufeff")  # files joined by `cat` have a byte order mark at each seam
        number += line.endswith(("\n", "\r"))
    text.detach()  # or it would close the stream, which is the caller's


def _short_lines(lines: Iterable[str]) -> Iterator[str]:
    for number, line in enumerate(lines, 1):
        if len(line) > MAX_ROW_CHARS:
            raise UserError(f"line {number} is over {MAX_ROW_CHARS:,} characters; split the row")
        yield line


def _whole_text(lines: Iterable[str]) -> str:
    pieces = []
    size = 0
    for line in lines:
        size += len(line)
        if size > MAX_DOCUMENT_CHARS:
            raise UserError(f"it is over {MAX_DOCUMENT_CHARS:,} characters; split it, or use JSONL")
        pieces.append(line)
    return "".join(pieces)


def _json_rows(lines: Iterable[str]) -> list[Any]:
    """A list of rows, a wrapper such as {"version": "1.1", "data": [...]}, or a single row."""
    document = _parse_json(_whole_text(lines), 1)
    if isinstance(document, list):
        return document
    for key, value in document.items():
        match key.lower(), value:
            case "data" | "rows" | "questions" | "examples", [dict(), *_]:
                return value
    return [document]


def _parse_json(text: str, line: int) -> Any:
    try:
        return json.loads(text.rstrip())
    except json.JSONDecodeError as error:
        line += error.lineno - 1
        cause = f"{error.msg}: column {error.colno}"
    except (RecursionError, ValueError) as error:  # thousands of brackets, or of digits
        cause = str(error)
    raise UserError(f"line {line} is not valid JSON ({cause}); fix it")


def _csv_rows(records: Iterator[tuple[str, list[str]]]) -> Rows:
    """CSV and TSV, as spreadsheets and scripts write them. A repeated header and a last total are no rows."""
    end: Any = "", []
    where, header = next(records, end)
    header = [cell.strip() or f"column_{number}" for number, cell in enumerate(_trimmed(header), 1)]
    names = _distinct_names(header, where)
    for (where, cells), following in pairwise(chain(records, [end])):
        filled = _trimmed(cells)
        if list(map(column_name, filled)) == names:
            continue
        if following is end and _TOTAL.fullmatch("\t".join(filled)):
            return
        if not len(filled) <= len(header) <= len(cells):
            raise UserError(
                f"{where} has {len(cells)} cells, but the header has {len(header)}; put the column "
                "names on the first line, and quote text that holds the separator or a line break"
            )
        yield where, dict(zip(header, map(Cell, cells)))


def _csv_records(lines: Iterator[str], known: Collection[str]) -> Iterator[tuple[str, list[str]]]:
    """The cells of each row that has any, from the header on."""
    # Excel may write "sep=;" first, and a person may put a title of a few lines above the header.
    start = 1
    while re.fullmatch(r"(sep=.)?\s*", first := next(lines, ",")):
        start += 1
    top = [first, *islice(lines, 9)]
    place = _header_place(top, known)
    start += place
    header = top[place]
    lines = chain(top[place:], lines)
    delimiter = _delimiter(header)
    if delimiter == "\t":
        lines = _with_stray_quotes_escaped(lines, header)
    csv.field_size_limit(MAX_ROW_CHARS)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    number = start
    try:
        for cells in reader:
            if _trimmed(cells):
                yield f"line {number}", cells
            number = start + reader.line_num
    except csv.Error as error:
        fix = "quote the whole cell, and double each quote inside it"
        raise UserError(f"line {number} is not valid CSV ({error}); {fix}") from None


def _header_place(top: list[str], known: Collection[str]) -> int:
    """The first line that names two known columns. The very first need name only one, among others."""
    for place, line in enumerate(top):
        cells = _trimmed(line.replace('"', "").split(_delimiter(line)))
        matches = sum(column_name(cell) in known for cell in cells)
        if matches > 1 or (matches and place == 0 and len(cells) > 1):
            return place
    return 0


def _delimiter(header: str) -> str:
    """By the header alone, since prose is full of commas."""
    unquoted = re.sub(r'"[^"]*"', "", header)
    return max(",\t;|", key=unquoted.count)


def _with_stray_quotes_escaped(lines: Iterator[str], header: str) -> Iterator[str]:
    """Most TSV is written with no quoting, so a cell may begin with a `"` that it never closes.

    A cell that really goes on below is told apart by its next line, which is not a whole row.
    """
    tabs = header.count("\t")
    for line, following in pairwise(chain(lines, [header])):
        if '"' in line and line.count("\t") == tabs <= following.count("\t"):
            try:
                next(csv.reader([line], delimiter="\t", skipinitialspace=True, strict=True))
            except csv.Error:
                escaped = line.rstrip("\r\n").replace('"', '""')
                line = re.sub(r"[^\t]+", r'"\g<0>"', escaped)
        yield line


def _trimmed(cells: list[str]) -> list[str]:
    """Up to the last cell that is not empty."""
    cells = list(cells)
    while cells and not cells[-1].strip():
        cells.pop()
    return cells


def _check_depth(value: Any, where: str, depth: int = 1) -> None:
    if depth > MAX_DEPTH:
        raise UserError(f"{where} is nested more than {MAX_DEPTH} deep; flatten it")
    for child in value.values() if isinstance(value, dict) else value:
        if isinstance(child, (dict, list)):
            _check_depth(child, where, depth + 1)


def _distinct_names(columns: Iterable[str], where: str) -> list[str]:
    names = list(map(column_name, columns))
    if len(set(names)) < len(names):
        raise UserError(f"{where} has two columns named {mode(names)!r:.40}; rename one")
    return names


def _brief(error: Exception) -> str:
    return " ".join(str(error).split())[:200]
