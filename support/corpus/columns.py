"""Finding a row's columns under the many names that data sets give them, and reading cells as text.

To read a new layout, add its names to `COLUMNS`.
"""

import ast
import json
import re
import unicodedata
from typing import Any

from support._plumbing import well_formed
from support.corpus.files import MAX_ROW_CHARS, Row, column_name
from support.errors import UserError, warn

Columns = dict[str, list[str]]

# Ours: theirs. The first that a row fills is taken, and a dot looks inside an object.
COLUMNS: Columns = {
    "id": ["id", "_id", "qid", "question_id", "questionid", "docid", "doc_id"],
    "question": ["question", "query", "questions", "extra_info.question", "input"],
    "answers": ["golden_answers", "answers", "answer", "ground_truth", "reward_model.ground_truth", "output"],
    "dataset": ["dataset", "data_source"],
    "supporting_ids": ["supporting_ids"],
    "supporting_titles": ["supporting_titles", "supporting_facts", "metadata.supporting_facts"],
    "paragraphs": ["paragraphs", "context", "ctxs", "metadata.context"],
    "title": ["title", "wikipedia_title"],
    "text": ["text", "contents", "content", "passage", "body", "context"],
}

_QUOTED = r"""(?:"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+')"""
_CURLY = "[“„][^“”]*+[”“]|‘.*?’(?=\\s*+[,\\]])"  # as a word processor rewrites quotes
_NUMBER = r"-?\d++(?:\.\d++)?"
_ITEM = re.compile(rf"{_QUOTED}|{_CURLY}|{_NUMBER}")
_PRINTED_LIST = re.compile(rf"\[\s*+(?:(?:{_ITEM.pattern})[\s,]*+)++\]")
_BARE_LIST = re.compile(r"\[([^\[\]]*+)\]")
_ALIAS_MARK = "<|answer_split|>"


def column_names(columns: dict[str, str] | None) -> Columns:
    names = dict(COLUMNS)
    for ours, theirs in (columns or {}).items():
        if ours not in COLUMNS:
            raise UserError(f"data.columns has no key {ours!r}; use one of {', '.join(COLUMNS)}")
        names[ours] = [column_name(theirs), *COLUMNS[ours]]
    return names


def warn_of_unused(columns: dict[str, str] | None, roles: list[str], row: Row, where: str) -> None:
    """One mapping serves all of a run's files, so a file may lack a mapped column. So may a typo."""
    for ours, theirs in (columns or {}).items():
        if ours in roles and not find(row, [column_name(theirs)]):
            warn(f"{where} has no column {theirs!r} (data.columns.{ours}); trying the usual names")


def find(row: Row, candidates: list[str]) -> str:
    """The first of these columns that the row fills, else the first that it has, else ""."""
    filled = (name for name in candidates if get(row, name) is not None)
    return next(filled, "") or next((name for name in candidates if name in row), "")


def find_required(row: Row, names: Columns, ours: str, where: str) -> str:
    if column := find(row, names[ours]):
        return column
    found = ", ".join(repr(name[:30]) for name in list(row)[:10])
    fix = f"put the column names first, or set data.columns.{ours}"
    raise UserError(f"{where} has no {ours} column (it has {found or 'none'}); {fix}")


def get(row: Any, column: str) -> Any:
    if not isinstance(row, dict) or not column:
        return None
    outer, _, inner = column.partition(".")
    return row[column] if column in row else get(row.get(outer), inner)


def take(row: Row, column: str) -> Any:
    """Remove a column that `find` found, so that what remains of the row is the task's `extra`."""
    if not column:
        return None
    outer, _, inner = column.partition(".")
    return row.pop(column) if column in row else take(row[outer], inner)


def take_id(row: Row, names: Columns, where: str, number: str) -> str:
    """`number` if the row has no id column, and "" if its id is empty."""
    column = find(row, names["id"])
    return as_text(take(row, column), where, column) if column else number


def as_text(value: Any, where: str, column: str) -> str:
    if isinstance(value, str):
        if len(value) > MAX_ROW_CHARS:
            raise UserError(f"{where}: {column} is over {MAX_ROW_CHARS:,} characters; split the row")
        if not value.isascii():
            value = unicodedata.normalize("NFC", well_formed(value))
        return value.strip()
    if isinstance(value, dict | list | tuple | bytes):
        raise UserError(f"{where}: {column} is a {type(value).__name__}, not text; check data.columns")
    if value is None or value != value:  # NaN is how pandas writes a gap
        return ""
    if isinstance(value, float) and value.is_integer():  # and a gap turns its column's 1990 into 1990.0
        return str(int(value))
    return str(value).lower() if isinstance(value, bool) else str(value)


def as_texts(value: Any, where: str, column: str) -> list[str]:
    """One value or several, however the layout wraps them."""
    if isinstance(value, dict):
        value = {key.lower(): inner for key, inner in value.items()}
    match value:
        case {"text": inner} | {"target": inner} | {"answer": inner}:  # SQuAD; Search-R1; KILT
            return as_texts(inner, where, column)
        case {"provenance": _}:  # KILT's evidence for no answer in particular
            return []
        case {"value": first, "aliases": others}:  # TriviaQA
            return as_texts([first, others], where, column)
        case str() if (items := _list_in_cell(value.strip(), where, column)) is not None:
            return as_texts(items, where, column)
        case list():
            items = value
        case _:
            items = [value]

    texts = []
    for item in items:
        if isinstance(value, list) and isinstance(item, dict | list):
            texts += as_texts(item, where, column)
        else:
            texts += map(str.strip, as_text(item, where, column).split(_ALIAS_MARK))
    return list(filter(None, texts))


def _list_in_cell(cell: str, where: str, column: str) -> list[Any] | None:
    """A list as JSON, Python or NumPy prints one, or as a person types it."""
    quoted = any(mark in cell for mark in "\"'“‘„")
    if quoted and _PRINTED_LIST.fullmatch(cell):
        try:  # one at a time, since NumPy prints no commas and Python would join its strings
            return [_unquoted(item) for item in _ITEM.findall(cell)]
        except (ValueError, SyntaxError):
            return None

    bare = _BARE_LIST.fullmatch(cell)
    if not bare:
        return None
    plural = column.endswith("s")
    if re.fullmatch(r"[\d\s,.+-]*", bare[1]):  # under `answer`, "[1, 2]" is one answer: an interval
        separator = r",\s+" if ", " in cell else r"[\s,]+"
        return re.split(separator, bare[1]) if plural else None
    if "," not in cell:
        return [bare[1]] if plural else None
    if not plural:
        warn(f"{where}: {cell[:40]} is read as several answers; for one, leave out the brackets")
    return [item.strip().strip('"“”') for item in re.split(r",(?!\d{3}\b)", bare[1])]


def _unquoted(item: str) -> str:
    if item[0] == '"':
        return json.loads(item)
    if item[0] == "'":
        return ast.literal_eval(item)
    return item if re.fullmatch(_NUMBER, item) else item[1:-1]
