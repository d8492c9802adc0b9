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
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, dropwhile, islice, pairwise, tee
from pathlib import Path
from typing import Any

import fsspec.compression
import huggingface_hub

from nanocapo.data.toy import toy_file
from nanocapo.errors import UserError, require, warn, warn_once
from nanocapo.storage import well_formed

Row = dict[str, Any]
Rows = Iterator[tuple[str, Row]]  # each with its place, "file:line", for messages

MAX_ROW_CHARS = 2**24
MAX_DOCUMENT_CHARS = 2**30  # of a file that is parsed whole; HotpotQA's training set is half of this
MAX_BLANK_CHARS = 2**22  # one after another
MAX_DEPTH = 32

# Our fields, and the columns that may hold them. The first that a row fills is used; a dot looks inside it.
COLUMNS = {
    "id": ["id", "_id", "qid", "question_id", "questionid", "docid", "doc_id"],
    "question": ["question", "query", "questions", "extra_info.question", "input", "problem", "prompt"],
    "answers": ["golden_answers", "answers", "answer", "ground_truth", "reward_model.ground_truth", "output"],
    "dataset": ["dataset", "data_source"],
    "supporting_ids": ["supporting_ids", "gold_docs"],
    "supporting_titles": [
        "supporting_titles",
        "supporting_facts",
        "metadata.supporting_facts",
        "evidence_list",
    ],
    "paragraphs": ["paragraphs", "context", "ctxs", "metadata.context"],
    "title": ["title", "wikipedia_title"],
    "text": ["text", "contents", "content", "passage", "body", "context"],
}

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
    patterns = [glob.escape(inner), f"{glob.escape(inner)}/*"]  # it may be a file or a folder
    try:
        root = huggingface_hub.snapshot_download(
            repository, repo_type="dataset", revision=revision, allow_patterns=patterns
        )
    except Exception as error:  # the hub's errors and its HTTP client's share no other base
        raise UserError(f"cannot fetch {address} ({_brief(error)}); check the name and your access") from None
    return Path(root, inner)


def list_files(local: Path) -> list[Path]:
    """The file itself, or every file under a folder that is not hidden, in the same order on every system."""
    files = []
    for path in sorted(local.rglob("*")) if local.is_dir() else [local]:
        if any(part.startswith(".") for part in path.relative_to(local).parts):
            continue
        if path.is_file():
            files.append(path)
        elif path.is_symlink():
            warn_once(f"the link {path} is not followed; to read what it leads to, list that too")
    return files


def column_name(name: str) -> str:
    """`Golden Answers ` and `golden_answers` are one column."""
    return "_".join(name.lower().split())


def read_table(path: str, verbatim: bool = False) -> Rows:
    """Each row of a file, or of a folder of shards. Keys go through `column_name`, unless `verbatim`."""
    local = resolve(path)
    empty = True
    for file in list_files(local):
        if file != local and file.stem.upper() == "README":
            continue
        name = path if file == local else str(file)
        with _opened(file, name) as stream:
            read = _parquet_rows if stream.peek(4).startswith(b"PAR1") else _text_rows
            for where, row in read(stream, name):
                _check_shape(row, where)
                empty = False
                yield where, row if verbatim else dict(zip(_distinct_names(row, where), row.values()))
    if empty:
        raise UserError(f"{path} has no rows; check the path, or export the file again")


def read_document(file: Path) -> str:
    with _opened(file, str(file)) as stream:
        return _whole_text(_lines(stream, str(file)), str(file))


@contextmanager
def _opened(file: Path, name: str) -> Iterator[Any]:
    """The file's bytes, out of their compression and their tar archive."""
    try:
        with file.open("rb") as raw:
            decompress = fsspec.compression.compr[_COMPRESSIONS.get(raw.peek(3)[:3])]
            stream = decompress(raw, mode="rb")
            is_tar = tarfile.is_tarfile(stream)
            stream.seek(0)
            if not is_tar:
                yield stream
                return
            # Not fsspec's TarFileSystem, which unpacks a whole archive to list it before the first row.
            with tarfile.open(fileobj=stream, mode="r:") as archive:
                # macOS adds a hidden twin of each file.
                members = (m for m in archive if m.isfile() and not Path(m.name).name.startswith("."))
                if not (member := next(members, None)):
                    raise UserError(f"{name} is an empty tar archive; fetch it again")
                yield archive.extractfile(member)
                if next(members, None):
                    raise UserError(f"{name} is a tar archive of several files; unpack it and name one")
                stream.read()  # gzip's checksum is at the very end
    except MemoryError:
        raise UserError(f"{name} does not fit in memory; split it, or use JSONL") from None
    except (OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError, tarfile.TarError) as error:
        raise UserError(f"cannot read {name} ({_brief(error)}); check it, or fetch it again") from None


def _parquet_rows(stream: Any, name: str) -> Rows:
    arrow = require("pyarrow", "parquet")
    parquet = require("pyarrow.parquet", "parquet")
    # Parquet is read by jumping about, which a compressed stream can only do by starting again.
    source = stream if type(stream) is io.BufferedReader else io.BytesIO(stream.read())
    try:
        batches = parquet.ParquetFile(source).iter_batches(batch_size=1024, use_threads=False)
        for number, row in enumerate(chain.from_iterable(batch.to_pylist() for batch in batches), 1):
            yield f"{name}:row {number}", row
    except (arrow.ArrowException, ValueError, OverflowError) as error:
        raise UserError(f"{name} is damaged Parquet ({_brief(error)}); fetch it again") from None


def _text_rows(stream: Any, name: str) -> Rows:
    lines, ahead = tee(_lines(stream, name))
    filled = filter(None, map(str.strip, ahead))
    first, second = next(filled, ""), next(filled, "")
    if first.startswith(("```", "//", "<")):
        raise UserError(f"{name} opens with a code fence, a comment or markup, not data; remove it")
    if not first.startswith(("{", "[")):
        return _csv_rows(_short_lines(lines, name), name)
    # Within one JSON document, only a comma or a closing bracket can follow an object.
    if first.startswith("{") and first.endswith("}") and second and second[0] not in ",]}":
        numbered = enumerate(_short_lines(lines, name), 1)
        return ((f"{name}:{n}", _parse_json(line, name, n)) for n, line in numbered if line.strip())
    return _json_rows(lines, name)


def _lines(stream: Any, name: str) -> Iterator[str]:
    """With their line ends. A line over MAX_ROW_CHARS comes in pieces, so that none can fill the memory."""
    head = stream.peek(32)
    for magic, what in _UNREADABLE.items():
        if head.startswith(magic):
            raise UserError(f"{name} is {what}")
    # Bad bytes are let through as surrogates and caught below, where their line is known.
    text = io.TextIOWrapper(stream, json.detect_encoding(head), errors="surrogateescape", newline="")
    number = 1
    blank = 0
    while line := text.readline(MAX_ROW_CHARS + 1):
        blank = blank + len(line) if line.isspace() else 0
        if blank > MAX_BLANK_CHARS:
            raise UserError(f"{name}:{number} follows over {MAX_BLANK_CHARS:,} blank characters; remove them")
        if not line.isascii() and well_formed(line) != line:
            raise UserError(f"{name}:{number} is not UTF-8 text; save the file as UTF-8")
        yield line.lstrip("\ufeff")  # files joined by `cat` have a byte order mark at each seam
        number += line.endswith(("\n", "\r"))
    text.detach()  # or it would close the stream, which is the caller's


def _short_lines(lines: Iterable[str], name: str) -> Iterator[str]:
    for number, line in enumerate(lines, 1):
        if len(line) > MAX_ROW_CHARS:
            raise UserError(f"{name}:{number} is over {MAX_ROW_CHARS:,} characters; split the row")
        yield line


def _whole_text(lines: Iterable[str], name: str) -> str:
    pieces = []
    size = 0
    for line in lines:
        size += len(line)
        if size > MAX_DOCUMENT_CHARS:
            raise UserError(f"{name} is over {MAX_DOCUMENT_CHARS:,} characters; split it, or use JSONL")
        pieces.append(line)
    return "".join(pieces)


def _json_rows(lines: Iterable[str], name: str) -> Rows:
    """A list of rows, a wrapper such as {"version": "1.1", "data": [...]}, or a single row."""
    text = _whole_text(lines, name)
    document = _parse_json(text, name, 1)
    rows = document if isinstance(document, list) else [document]
    for key, value in document.items() if isinstance(document, dict) else []:
        match key.lower(), value:
            case "data" | "rows" | "questions" | "examples", [dict(), *_]:
                rows = value
                break
    if rows == [document] and len(text) > MAX_ROW_CHARS:
        raise UserError(f"{name} is one row of over {MAX_ROW_CHARS:,} characters; split it")
    del text  # it may be large, and the rows are taken slowly
    for number, row in enumerate(rows, 1):
        yield f"{name}:row {number}", row


def _parse_json(text: str, name: str, line: int) -> Any:
    try:
        return json.loads(text.rstrip())
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        raise UserError(f"{name}:{line + error.lineno - 1} is not valid JSON ({cause}); fix it") from None
    except RecursionError:
        raise UserError(f"{name}:{line} is nested more than {MAX_DEPTH} deep; flatten it") from None
    except ValueError:
        raise UserError(f"{name}:{line} has a number of thousands of digits; put it in quotes") from None


def _csv_rows(lines: Iterator[str], name: str) -> Rows:
    """CSV and TSV, as spreadsheets and scripts write them. A repeated header and a last total are no rows."""
    records = _csv_records(lines, name)
    where, header = next(records, ("", []))
    header = [cell.strip() or f"column_{number}" for number, cell in enumerate(_trimmed(header), 1)]
    names = _distinct_names(header, where)
    for (where, cells), (following, _) in pairwise(chain(records, [("", [])])):
        filled = _trimmed(cells)
        if list(map(column_name, filled)) == names:
            continue
        if not following and _TOTAL.fullmatch("\t".join(filled)):
            warn(f"{where} is a total, and is left out")
        elif len(filled) <= len(header) <= len(cells):
            yield where, dict(zip(header, map(Cell, cells)))
        else:
            raise UserError(
                f"{where} has {len(cells)} cells, but the header has {len(header)}; put the column "
                "names on the first line, and quote text that holds the separator or a line break"
            )


def _csv_records(lines: Iterator[str], name: str) -> Iterator[tuple[str, list[str]]]:
    """The cells of each row that has any, from the header on."""
    # Excel may write "sep=;" first, and a person may put a title of a few lines above the header.
    numbered = dropwhile(lambda item: re.fullmatch(r"(sep=.)?\s*", item[1]), enumerate(lines, 1))
    top = list(islice(numbered, 10)) or [(1, "")]
    top = top[_header_place([line for _, line in top]) :]
    start, header = top[0]
    lines = chain((line for _, line in top), lines)
    delimiter = _delimiter(header)
    if delimiter == "\t":
        lines = _with_stray_quotes_escaped(lines, header)
    csv.field_size_limit(MAX_ROW_CHARS)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    number = start
    try:
        for cells in reader:
            if _trimmed(cells):
                yield f"{name}:{number}", cells
            number = start + reader.line_num
    except csv.Error as error:
        fix = "quote the whole cell, and double each quote inside it"
        raise UserError(f"{name}:{number} is not valid CSV ({error}); {fix}") from None


def _header_place(top: list[str]) -> int:
    """The first line that names columns we know; failing that, the first line."""
    known = {"prediction", "status", *chain(*COLUMNS.values())}
    for place, line in enumerate(top):
        cells = [column_name(cell.strip().strip('"')) for cell in line.split(_delimiter(line))]
        matches = sum(cell in known for cell in cells)
        if matches >= 2 or (matches and place == 0 and sum(map(bool, cells)) >= 2):
            return place
    return 0


def _delimiter(header: str) -> str:
    """By the header alone, since prose is full of commas."""
    return max(",\t;|", key=re.sub(r'"[^"]*"', "", header).count)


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
                line = '"' + line.rstrip("\r\n").replace('"', '""').replace("\t", '"\t"') + '"\n'
        yield line


def _trimmed(cells: list[str]) -> list[str]:
    """Up to the last cell that is not empty."""
    cells = list(cells)
    while cells and not cells[-1].strip():
        cells.pop()
    return cells


def _check_shape(row: Any, where: str) -> None:
    if not isinstance(row, dict):
        raise UserError(f'{where} is not a JSON object; write each row as {{"column": value, ...}}')
    level: list[Any] = [row]
    for _ in range(MAX_DEPTH):
        children = (child for item in level for child in (item.values() if isinstance(item, dict) else item))
        if not (level := [child for child in children if isinstance(child, (dict, list))]):
            return
    raise UserError(f"{where} is nested more than {MAX_DEPTH} deep; flatten it")


def _distinct_names(columns: Iterable[str], where: str) -> list[str]:
    names = list(map(column_name, columns))
    if len(set(names)) < len(names):
        repeated, _ = Counter(names).most_common()[0]
        raise UserError(f"{where} has two columns named {repeated[:40]!r}; rename one")
    return names


def _brief(error: Exception) -> str:
    return " ".join(str(error).split())[:200]
