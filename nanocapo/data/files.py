"""From a path to rows: JSON, JSONL, CSV, TSV or Parquet, compressed or not.

The bytes say what a file is, never its name: published `.jsonl` files turn out to be gzip or tar.gz.
Everything but a whole-file JSON document is streamed.
"""

import bz2
import functools
import glob
import gzip
import io
import json
import lzma
import re
import tarfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

from nanocapo.data.tables import table_rows
from nanocapo.errors import UserError, require, warn
from nanocapo.storage import well_formed

Row = dict[str, Any]
_Numbered = Iterator[tuple[int, str]]  # lines, with their numbers

MAX_ROW_CHARS = 2**24
MAX_DOCUMENT_CHARS = 2**30  # of a file that is parsed whole; HotpotQA's training set is half of this
MAX_DEPTH = 32
_MAX_BLANK_CHARS = 2**22  # in a row

_HUB_PATH = re.compile(r"hf://datasets/([^/]+/[^/@]+)(?:@(refs/[^/]+/[^/]+|[^/]+))?/(.+)")
_DECOMPRESSORS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}
_WRAPPERS = ("data", "rows", "questions", "examples")  # as in {"version": "1.1", "data": [...]}
_UNREADABLE = {
    b"PK\x03\x04": "a zip archive or an Office file; unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "an Office file; save it as CSV",
    b"\x28\xb5\x2f\xfd": "compressed with zstd; unpack it",
    b"%PDF": "a PDF; convert it to text",
    b"ARROW1": "an Arrow file; save it as Parquet",
    b"\xff\xff\xff\xff": "an Arrow stream; save it as Parquet",
    b"version https://git-lfs": "a Git LFS pointer, not the data; run git lfs pull",
    b"<!DOCTYPE": "a web page, not the data; download the raw file",
    b"<!doctype": "a web page, not the data; download the raw file",
}


def resolve(path: str) -> Path:
    """The local file or folder for a path, an `hf://datasets/` address or a part of the toy world."""
    path = str(path)
    if path.startswith("toy:"):
        from nanocapo.data.toy import toy_file

        return toy_file(path)
    if "://" in path:
        return _download(path)
    local = Path(path).expanduser() if path.startswith("~/") else Path(path)
    if not path or not local.exists():
        where = "" if local.is_absolute() else " in the working folder"
        raise UserError(f"{path or 'an empty path'} does not exist{where}; check the path")
    return local


def list_files(folder: Path) -> list[Path]:
    """Every file under `folder` that is not hidden, in the same order on every system."""
    files = []
    for path in sorted(folder.rglob("*")):
        if any(part.startswith(".") for part in path.relative_to(folder).parts):
            continue
        if path.is_file():
            files.append(path)
        elif path.is_symlink():
            _warn_of_link(path)
    return files


@functools.cache  # a folder is listed several times
def _warn_of_link(path: Path) -> None:
    warn(f"the link {path} is not followed; to read what it leads to, list that too")


def read_table(path: str, verbatim: bool = False) -> Iterator[tuple[str, Row]]:
    """Each row of a file, or of a folder of shards, as ("file:line", row).

    Its keys are as `column_name` gives them, unless `verbatim`.
    """
    local = resolve(path)
    shards = {str(file): file for file in list_files(local)} if local.is_dir() else {path: local}
    empty = True
    for name, file in shards.items():
        with _opened(file, name) as stream:
            is_parquet = stream.peek(4).startswith(b"PAR1")
            for where, row in (_parquet_rows if is_parquet else _text_rows)(stream, name):
                empty = False
                yield where, row if verbatim and isinstance(row, dict) else _checked(row, where)
    if empty:
        raise UserError(f"{path} has no rows; check the path, or export the file again")


def read_document(file: Path) -> str:
    """The whole of a text file."""
    with _opened(file, str(file)) as stream:
        return _joined(_lines(stream, str(file)), str(file))


def column_name(name: str) -> str:
    """`Golden Answers ` and `golden_answers` are one column."""
    return "_".join(name.lower().split())


def _download(address: str) -> Path:
    from huggingface_hub import snapshot_download

    if not (match := _HUB_PATH.fullmatch(address.rstrip("/"))):
        raise UserError(f"cannot fetch {address}; give a local path or hf://datasets/owner/name/path")
    repository, revision, inner = match.groups()
    patterns = [glob.escape(inner), f"{glob.escape(inner)}/*"]  # it may be a file or a folder
    try:
        root = snapshot_download(repository, repo_type="dataset", revision=revision, allow_patterns=patterns)
    except Exception as error:  # the hub's errors and its HTTP client's share no other base
        raise UserError(f"cannot fetch {address} ({_brief(error)}); check the name and your access") from None
    if not (local := Path(root, inner)).exists():
        raise UserError(f"{repository} has no file or folder {inner}; check the path (wildcards do not work)")
    return local


@contextmanager
def _opened(file: Path, name: str) -> Iterator[io.BufferedReader]:
    """The file's bytes, out of their compression and their tar archive."""
    try:
        with file.open("rb") as stream:
            for magic, decompress in _DECOMPRESSORS.items():
                if stream.peek(8).startswith(magic):
                    stream = io.BufferedReader(decompress(stream))
            if stream.peek(265)[257:265] not in (b"ustar\x0000", b"ustar  \0"):
                yield stream
                return
            with tarfile.open(fileobj=stream, mode="r:") as archive:
                # macOS adds a hidden twin of each file.
                members = (m for m in archive if m.isfile() and not Path(m.name).name.startswith("."))
                member: Any = archive.extractfile(first) if (first := next(members, None)) else io.BytesIO()
                yield io.BufferedReader(member)
                # Checked last, since looking ahead would unpack a large archive twice.
                if next(members, None):
                    raise UserError(f"{name} is a tar archive of several files; unpack it and name one")
                stream.read()  # gzip's checksum is at the very end
    except MemoryError:
        raise UserError(f"{name} does not fit in memory; split it, or use JSONL") from None
    except (OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError, tarfile.TarError) as error:
        raise UserError(f"cannot read {name} ({_brief(error)}); check it, or fetch it again") from None


def _parquet_rows(stream: io.BufferedReader, name: str) -> Iterator[tuple[str, Any]]:
    arrow = require("pyarrow", "parquet")
    parquet = require("pyarrow.parquet", "parquet")
    # Parquet is read by jumping about, which a compressed stream can only do by starting again.
    source = stream if isinstance(stream.raw, io.FileIO) else io.BytesIO(stream.read())
    try:
        batches = parquet.ParquetFile(source).iter_batches(batch_size=1024, use_threads=False)
        for number, row in enumerate(chain.from_iterable(batch.to_pylist() for batch in batches), 1):
            yield f"{name}:row {number}", row
    except (arrow.ArrowException, ValueError, OverflowError) as error:
        raise UserError(f"{name} is damaged Parquet ({_brief(error)}); fetch it again") from None


def _lines(stream: io.BufferedReader, name: str) -> _Numbered:
    head = stream.peek(32)
    for magic, what in _UNREADABLE.items():
        if head.startswith(magic):
            raise UserError(f"{name} is {what}")
    encoding = json.detect_encoding(head)  # UTF-8, -16 or -32
    # Bad bytes are let through as surrogates and caught below, where their line is known.
    text = io.TextIOWrapper(stream, encoding, errors="surrogateescape", newline="")
    number = 1
    blank = 0  # characters since the last line that had any text
    try:
        while line := text.readline(MAX_ROW_CHARS + 1):  # a longer line comes in pieces, under one number
            blank = blank + len(line) if line.isspace() else 0
            if blank > _MAX_BLANK_CHARS:
                raise UserError(
                    f"{name}:{number} follows over {_MAX_BLANK_CHARS:,} blank characters; remove them"
                )
            if not line.isascii() and well_formed(line) != line:
                raise UserError(f"{name}:{number} is not UTF-8 text; save the file as UTF-8")
            yield number, line.lstrip("\ufeff")  # files joined by `cat` have a mark at each seam
            number += line.endswith(("\n", "\r"))
    finally:
        if not stream.closed:
            text.detach()  # or it would close the stream, which is the caller's


def _joined(lines: _Numbered, name: str) -> str:
    pieces = []
    size = 0
    for _, line in lines:
        size += len(line)
        if size > MAX_DOCUMENT_CHARS:
            raise UserError(f"{name} is over {MAX_DOCUMENT_CHARS:,} characters; split it, or use JSONL")
        pieces.append(line)
    return "".join(pieces)


def _limited(lines: _Numbered, name: str) -> _Numbered:
    for number, line in lines:
        if len(line) > MAX_ROW_CHARS:
            raise UserError(f"{name}:{number} is over {MAX_ROW_CHARS:,} characters; split the row")
        yield number, line


def _text_rows(stream: io.BufferedReader, name: str) -> Iterator[tuple[str, Any]]:
    lines = _lines(stream, name)
    start, first = next(((number, line) for number, line in lines if line.strip()), (0, ""))
    opening = first[:200].lstrip()
    if opening.startswith(("```", "//", "<")):
        raise UserError(f"{name}:{start} is a code fence, a comment or markup, not data; remove it")
    if opening.startswith(("{", "[")):
        return _json_rows(first, start, lines, name)
    return _csv_rows(chain([(start, first)], lines), name)


def _json_rows(first: str, start: int, rest: _Numbered, name: str) -> Iterator[tuple[str, Any]]:
    """JSONL if the first line is a whole row; otherwise the file is one document."""
    value = _parse_json(first, start, name, may_continue=True) if len(first) <= MAX_ROW_CHARS else None
    if value is None:
        value = _parse_json(_joined(chain([(start, first)], rest), name), start, name)
    second = next(((number, line) for number, line in rest if line.strip()), None)
    if isinstance(value, dict) and not second:
        wrapped = (inner for key, inner in value.items() if key.lower() in _WRAPPERS and _is_table(inner))
        value = next(wrapped, value)
    if isinstance(value, list) and not second:
        yield from ((f"{name}:row {number}", item) for number, item in enumerate(value, 1))
        return
    for number, line in _limited(chain([(start, first)], [second] if second else [], rest), name):
        if line.strip():
            yield f"{name}:{number}", value if number == start else _parse_json(line, number, name)


def _is_table(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _parse_json(text: str, start: int, name: str, may_continue: bool = False) -> Any:
    """With `may_continue`, text that is right as far as it goes gives None."""
    text = text.rstrip()
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        if may_continue and error.pos == len(text):
            return None
        cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        raise UserError(f"{name}:{start + error.lineno - 1} is not valid JSON ({cause}); fix it") from None
    except RecursionError:
        raise UserError(f"{name}:{start} is nested more than {MAX_DEPTH} deep; flatten it") from None
    except ValueError:
        raise UserError(f"{name}:{start} has a number of thousands of digits; put it in quotes") from None


def _csv_rows(lines: _Numbered, name: str) -> Iterator[tuple[str, Any]]:
    from nanocapo.data.layouts import COLUMNS

    known = {"prediction", "status", *chain(*COLUMNS.values())}
    rows = table_rows(_limited(lines, name), name, lambda cell: column_name(cell) in known, MAX_ROW_CHARS)
    for number, (where, header, cells) in enumerate(rows):
        if number == 0:
            _require_distinct(header, f"the header of {name}")
        yield where, dict(zip(header, cells))


def _checked(row: Any, where: str) -> Row:
    if not isinstance(row, dict):
        raise UserError(f'{where} is not a JSON object; write each row as {{"column": value, ...}}')
    level: list[Any] = [row]
    for _ in range(MAX_DEPTH):
        children = (child for item in level for child in (item.values() if isinstance(item, dict) else item))
        if not (level := [child for child in children if isinstance(child, (dict, list))]):
            break
    else:
        raise UserError(f"{where} is nested more than {MAX_DEPTH} deep; flatten it")
    named = {column_name(key): value for key, value in row.items()}
    if len(named) < len(row):
        _require_distinct(list(row), where)
    return named


def _require_distinct(columns: list[str], where: str) -> None:
    seen = set()
    for column in map(column_name, columns):
        if column in seen:
            raise UserError(f"{where} has two columns named {column[:40]!r}; rename one")
        seen.add(column)


def _brief(error: Exception) -> str:
    return " ".join(str(error).split())[:200]
