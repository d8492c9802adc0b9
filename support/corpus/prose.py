"""Text and Markdown files as a corpus: each is cut into passages of whole sentences."""

import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from support.corpus.columns import COLUMNS, as_text, find
from support.corpus.files import list_files, read_document, read_table
from support.errors import UserError, warn
from support.records import Passage

TEXT_SUFFIXES = (".md", ".markdown", ".mdx", ".rst", ".txt")
_MARKDOWN = TEXT_SUFFIXES[:3]
_HEADING = re.compile(r"^(```|~~~)(?s:.*?)(?:^\1|\Z)|^ {0,3}#{1,6}[ \t]+(?P<heading>[^\r\n]*)", re.MULTILINE)


def is_prose(local: Path, text_columns: list[str] | None = None) -> bool:
    if local.is_dir():
        return any(file.suffix.lower() in TEXT_SUFFIXES for file in list_files(local))
    if local.suffix.lower() != ".txt":
        return local.suffix.lower() in TEXT_SUFFIXES
    try:  # Excel saves tables as .txt
        _, row = next(read_table(str(local)))
    except UserError:
        return True
    return len(row) < 2 or not find(row, text_columns or COLUMNS["text"])


def prose_passages(local: Path, chunk_words: int) -> Iterator[Passage]:
    total = 0
    for file in list_files(local) if local.is_dir() else [local]:
        try:
            if file.suffix.lower() not in TEXT_SUFFIXES:
                raise UserError(f"{file} is not text or Markdown")
            if not (text := unicodedata.normalize("NFC", read_document(file)).strip()):
                raise UserError(f"{file} is empty")
        except UserError as error:
            warn(f"skipped a file: {error}")
            continue
        heading = re.match(r"(?s:---\s.*?\n---\s++)?# +([^\r\n]+)", text)  # perhaps after front matter
        title = as_text(_heading_text(heading[1]) if heading else file.stem, str(file), "title")
        name = as_text(file.relative_to(local.parent).as_posix(), str(file), "name")
        if file.suffix.lower() in _MARKDOWN:
            text = _HEADING.sub(_without_marks, text)
        for number, chunk in enumerate(_chunks(text, chunk_words)):
            total += 1
            yield Passage(f"{name}#{number}", title, chunk)
    if not total:
        raise UserError(f"{local} holds no text that can be read; check the path")


def _without_marks(match: re.Match[str]) -> str:
    """A heading stands as a sentence of its own. In fenced code, a # is a comment, and stays."""
    if match["heading"] is None:
        return match[0]
    return f"\n{_heading_text(match['heading'])}\n"


def _heading_text(heading: str) -> str:
    """`C# ##` is `C#`."""
    words, _, last = heading.strip().rpartition(" ")
    return heading if last.strip("#") else words


def _chunks(text: str, size: int) -> Iterator[str]:
    """Runs of up to `size` words. A sentence is cut only if it is longer than that by itself."""
    chunk: list[str] = []
    for sentence in re.split(r"(?<=[.!?])\s+|\n[ \t\r]*\n", text):
        words = sentence.split()
        for start in range(0, len(words), size):
            piece = words[start : start + size]
            if len(chunk) + len(piece) > size:
                yield " ".join(chunk)
                chunk = []
            chunk += piece
    if chunk:
        yield " ".join(chunk)
