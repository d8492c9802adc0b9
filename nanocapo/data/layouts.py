"""From rows to tasks and passages, in the layouts that the field's data sets use.

For a new layout, add its column names to `files.COLUMNS`, and any new shape to `_texts` or `_paragraphs`.
"""

import ast
import html
import json
import re
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain, count
from pathlib import Path
from string import ascii_uppercase
from typing import Any
from urllib.parse import unquote

from nanocapo.data import files
from nanocapo.data.files import COLUMNS, MAX_ROW_CHARS, Cell, Row, Rows, column_name, list_files, read_table
from nanocapo.errors import UserError, warn
from nanocapo.records import Passage, Task
from nanocapo.storage import digest, well_formed

Columns = dict[str, str] | None  # data.columns: a field, and the user's name for its column


class _Fields:
    """A row, read by field. A column that is taken leaves the row, and what remains is a task's `extra`."""

    def __init__(self, where: str, row: Row, columns: Columns) -> None:
        self.where = where
        self.row = row
        self.columns = columns or {}

    def column(self, field: str) -> str:
        """The first of the field's columns that the row fills, else the first that it has, else ""."""
        names = COLUMNS[field]
        if field in self.columns:
            names = [column_name(self.columns[field]), *names]
        filled = (name for name in names if _lookup(self.row, name) is not None)
        return next(chain(filled, (name for name in names if name in self.row)), "")

    def require(self, field: str) -> str:
        if column := self.column(field):
            return column
        found = ", ".join(repr(name[:30]) for name in list(self.row)[:10])
        fix = f"put the column names first, or set data.columns.{field}"
        raise UserError(f"{self.where} has no {field} column (it has {found or 'none'}); {fix}")

    def get(self, field: str, take: bool = False) -> Any:
        return _lookup(self.row, self.column(field), take)

    def text(self, field: str, take: bool = False) -> str:
        return _text(self.get(field, take), f"{self.where}: {field}")

    def take_id(self, number: int) -> str:
        return self.text("id", take=True) if self.column("id") else str(number)

    def check_mapping(self, *fields: str) -> None:
        """One mapping serves all of a run's files, so a file may lack a mapped column. So may a typo."""
        for field, name in self.columns.items():
            if field not in COLUMNS:
                raise UserError(f"data.columns has no key {field!r}; use one of {', '.join(COLUMNS)}")
            if field in fields and self.column(field) != column_name(name):
                warn(f"{self.where} has no column {name!r} (data.columns.{field}); trying the usual names")


def _lookup(row: Any, column: str, take: bool = False) -> Any:
    if not isinstance(row, dict) or not column:
        return None
    if column in row:
        return row.pop(column) if take else row[column]
    outer, _, inner = column.partition(".")
    return _lookup(row.get(outer), inner, take)


def stem(path: str) -> str:
    """`data/nq.v2.jsonl.gz` gives `nq.v2`."""
    return re.sub(r"(?i)(\.(jsonl?|ndjson|[ct]sv|txt|parquet|tar|t?gz|bz2|xz))+$", "", Path(path).name)


def page_key(title: str) -> str:
    """One page has several spellings: `AT&T Labs`, `AT&amp;T Labs`, and its address, `AT%26T_Labs`."""
    plain = unicodedata.normalize("NFC", html.unescape(unquote(title)))
    return " ".join(plain.replace("_", " ").split())


# Values

# SQuAD's, TriviaQA's and Search-R1's answers, and HotpotQA's facts, as an export prints them into a cell.
# Only these shapes, since a gold answer may itself be JSON or a matrix.
_PRINTED_ANSWERS = re.compile(r"""\s*\[?\{(?s:.*?)["'](answer_start|aliases|target)["']:""")
_PRINTED_FACTS = re.compile(r"""\s*(\[[\[{]["']|\[array\(|\{["'](title|sent_id)["']:)""")
# An item of a printed list: in straight quotes, in a word processor's curly ones, or a number.
_ITEM = r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'|[“„][^“”]*+[”“]|‘.*?’(?=\s*+[,\]])|-?\d++(?:\.\d++)?"""


def _text(value: Any, where: str) -> str:
    if isinstance(value, str):
        if len(value) > MAX_ROW_CHARS:
            raise UserError(f"{where} is over {MAX_ROW_CHARS:,} characters; split the row")
        return (value if value.isascii() else unicodedata.normalize("NFC", well_formed(value))).strip()
    if isinstance(value, dict | list | tuple | bytes):
        raise UserError(f"{where} is a {type(value).__name__}, not text; check data.columns")
    if value is None or value != value:  # NaN is how pandas writes a gap
        return ""
    if isinstance(value, float) and value.is_integer():  # and a gap turns its column's 1990 into 1990.0
        return str(int(value))
    return str(value).lower() if isinstance(value, bool) else str(value)


def _texts(value: Any, where: str, unquoted: bool = True) -> list[str]:
    """One value or several, however the layout wraps them. `where` ends in the column's name."""
    if isinstance(value, dict):
        value = {key.lower(): inner for key, inner in value.items()}
    match value:
        case {"text": inner} | {"target": inner} | {"answer": inner}:  # SQuAD; Search-R1; KILT
            return _texts(inner, where, unquoted)
        case {"provenance": _}:  # KILT's evidence for no answer in particular
            return []
        case {"value": first, "aliases": others}:  # TriviaQA
            value = [first, others]
        case str():
            value = _printed_list(value.strip(), where, unquoted)
    texts = []
    for item in value if isinstance(value, list) else [value]:
        if item is not value and isinstance(item, dict | list):
            texts += _texts(item, where, unquoted)
        else:
            texts += map(str.strip, _text(item, where).split("<|answer_split|>"))
    return list(filter(None, texts))


def _printed_list(cell: str, where: str, unquoted: bool) -> list[str]:
    """The items of a list as JSON, Python or NumPy prints one, or typed `unquoted`; else the cell."""
    if re.search("[\"'“‘„]", cell) and re.fullmatch(rf"\[\s*+(?:(?:{_ITEM})[\s,]*+)++\]", cell):
        try:  # one at a time, since NumPy prints no commas and Python would join its strings
            return [_unquoted(item) for item in re.findall(_ITEM, cell)]
        except (ValueError, SyntaxError):
            return [cell]
    if not unquoted or not (bare := re.fullmatch(r"\[([^\[\]]*+)\]", cell)):
        return [cell]
    plural = where.endswith("s")
    if re.fullmatch(r"[\d\s,.+-]*", bare[1]):  # under `answer`, "[1, 2]" is one answer: an interval
        return re.split(r",\s+" if ", " in cell else r"[\s,]+", bare[1]) if plural else [cell]
    if not plural:
        if "," not in cell:
            return [cell]
        warn(f"{where}: {cell[:40]} is read as several answers; for one, leave out the brackets")
    return [item.strip().strip('"“”') for item in re.split(r",(?!\d{3}\b)", bare[1])]


def _unquoted(item: str) -> str:
    if item[0] in "\"'":
        return json.loads(item) if item[0] == '"' else ast.literal_eval(item)
    return item[1:-1] if item[0] in "“„‘" else item


def _restored(cell: Any, shape: re.Pattern[str], where: str) -> Any:
    """The structure that a cell was printed from, if it has this shape; else the cell."""
    if not (isinstance(cell, str) and shape.match(cell)):
        return cell
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(cell.strip())
    raise UserError(f"{where} holds a printed structure that cannot be read; save it as JSONL")


# Questions


def read_tasks(
    path: str,
    columns: Columns = None,
    dataset: str = "",
    own_ids: bool = False,
    indexed: bool = True,
    left_out: list[str] | None = None,
    rows: Rows | None = None,
) -> list[Task]:
    """The questions of one file, or of `rows`. Rows with no data set get `dataset`, or the file's stem.

    Where ids are empty or repeated the rows are numbered instead; with `own_ids`, that is an error.
    Unless its paragraphs are `indexed`, no search will return their ids, so only their titles are evidence.
    The ids of rows with no answer are added to `left_out`, since a file of predictions may have them too.
    """
    dataset = dataset or stem(path)
    left_out = [] if left_out is None else left_out
    tasks: dict[int, Task] = {}  # by row number
    places: dict[tuple[str, str], str] = {}  # of each data set and id
    bad_id = ""  # the first
    blank = []  # the places of rows that should have an answer
    for number, (where, row) in enumerate(rows or _question_rows(path)):
        fields = _Fields(where, row, columns)
        if number == 0:
            fields.check_mapping("question", "answers", "dataset")
        flags = {key: str(row.get(key)).strip().lower() for key in ("is_impossible", "answerable")}
        if flags["is_impossible"] == "true" or flags["answerable"] == "false":
            left_out.append(fields.take_id(number))
            continue
        task = _task(fields, number, dataset, indexed)
        if not task.answers:
            left_out.append(task.id)
            blank.append(where)
            continue
        tasks[number] = task
        if not task.id:
            bad_id = bad_id or f"{where} has an empty id"
        elif earlier := places.get((task.dataset, task.id)):
            bad_id = bad_id or f"{where} repeats the id {task.id[:60]!r} of {earlier}"
        places[task.dataset, task.id] = where

    if len(blank) > max(1, (len(tasks) + len(blank)) / 10):  # probably the wrong column, or a blind test set
        raise UserError(f"{blank[0]} has no answer, like {len(blank) - 1} more rows; fill or remove them")
    if not tasks:
        raise UserError(f"{path} has no question with an answer; check the path")
    if left_out:
        warn(f"{path}: left out {len(left_out)} questions that are unanswerable or have a blank answer")
    if bad_id and own_ids:
        raise UserError(f"{bad_id}, and predictions are matched by id; give each row its own")
    if bad_id:
        warn(f"{bad_id}, so the rows are numbered instead, from 0")
        return [replace(task, id=str(number)) for number, task in tasks.items()]
    if len({task.id for task in tasks.values()}) < len(tasks):  # merged sets may each start at test_0
        return [replace(task, id=f"{task.dataset}/{task.id}") for task in tasks.values()]
    return list(tasks.values())


def _question_rows(path: str) -> Rows:
    """One row a question. SQuAD nests them in paragraphs, and those in articles."""
    for where, row in read_table(path):
        match row:
            case {"paragraphs": [{"qas": _}, *_] as paragraphs}:
                for number, paragraph in enumerate(paragraphs, 1):
                    place = f"{where}, paragraph {number}"
                    questions = _lookup(paragraph, "qas")
                    if not isinstance(questions, list) or not all(isinstance(q, dict) for q in questions):
                        raise UserError(f"{place} has no list of questions under qas; add one")
                    shared = {"title": row.get("title"), "context": paragraph.get("context")}
                    yield from ((place, question | shared) for question in questions)
            case _:
                yield where, row


def _task(fields: _Fields, number: int, dataset: str, indexed: bool) -> Task:
    row, where = fields.row, fields.where
    # Another trainer's chat messages are dropped, since a harness writes its own.
    messages = row.pop("prompt") if isinstance(row.get("prompt"), list) else []
    asked = [message.get("content") for message in messages if _lookup(message, "role") == "user"]
    if asked and fields.get("question") is None:
        row["question"] = asked[-1]
    fields.require("question")
    question = fields.text("question", take=True)

    ids, titles = _evidence(fields)  # first, since KILT keeps it with its answers
    if "masks" in row and not fields.column("answers"):  # a cloze task: see Task.answer_parts
        row["masks"] = _texts(row["masks"], f"{where}: masks")
        answers = ["; ".join(row["masks"])]
    else:
        answers = _answers(fields)
    answers += _texts(row.pop("answer_aliases", None), f"{where}: answer_aliases")
    answers = list(dict.fromkeys(filter(None, answers)))
    if answers and not question:
        raise UserError(f"{where} has no question; fill it or remove the row")

    if paragraphs := _paragraphs(fields):
        fields.get("paragraphs", take=True)
        pages = list(map(page_key, titles))
        gold = [passage for passage, marked in paragraphs if marked]
        gold = gold or [p for page in pages for p, _ in paragraphs if page_key(p.title) == page]
        # Ids come before titles when evidence is matched, so they must cover every page.
        lacking = set(pages) - {page_key(passage.title) for passage in gold}
        if indexed and not ids and not (lacking and any(passage.title for passage in gold)):
            ids = list(dict.fromkeys(passage.id for passage in gold))
        titles = titles or [passage.title for passage in gold if passage.title]

    id = fields.take_id(number)
    dataset = fields.text("dataset", take=True) or dataset
    extra = json.loads(json.dumps(row, default=str), parse_constant=lambda _: None)  # dates, NaN
    return Task(id, question, answers, dataset, ids, titles, extra)


def _answers(fields: _Fields) -> list[str]:
    """As a person would say them: a boolean is yes or no, and a choice's place or letter is its text."""
    where = f"{fields.where}: {fields.require('answers')}"
    given = _restored(fields.get("answers", take=True), _PRINTED_ANSWERS, where)
    first = given[0] if given and isinstance(given, list) else given  # for its type
    choices = _choices(fields)
    answers = []
    for text in _texts(given, where, unquoted=isinstance(given, Cell)):
        # Among the choices "1", "2" and "3", the text "2" is a choice but the number 2 is a place.
        is_code = choices and (text if isinstance(first, str) else first) not in choices.values()
        if isinstance(first, bool | Cell) and text.lower() in ("true", "false"):
            answers += ["yes" if text.lower() == "true" else "no", text]
        elif is_code and text in choices:
            answers += [_text(choices[text], where), text if text.isalpha() else ""]
        elif is_code and "0" in choices and text.isdecimal() and str(int(text[:9]) - 1) in choices:
            raise UserError(f"{where} is {text}, past the last choice; count the choices from 0")
        elif isinstance(first, Cell) and re.fullmatch(r"-?\d+\.0", text):  # an export's 1990.0
            answers += [text, text.removesuffix(".0")]
        else:
            answers.append(text)
    return answers


def _choices(fields: _Fields) -> dict[str, Any]:
    """A multiple-choice question's options, by their labels, or else by both place and letter."""
    value = fields.row.get("choices") or fields.row.get("options")
    match _texts(value, f"{fields.where}: choices") if isinstance(value, str) else value:
        case {"label": [*labels], "text": [*texts]}:  # ARC and CommonsenseQA on the hub
            return dict(zip(map(str, labels), texts))
        case [{"label": _, "text": _}, *_] as options:
            return {str(_lookup(option, "label")): _lookup(option, "text") for option in options}
        case dict(by_label):
            return by_label
        case [_, _, *_] as texts:
            return {str(place): text for place, text in enumerate(texts)} | dict(zip(ascii_uppercase, texts))
    return {}


def _evidence(fields: _Fields) -> tuple[list[str], list[str]]:
    """Supporting ids and titles. Either column may list whole documents, which have one or the other."""
    found: dict[str, list[str]] = {"id": [], "title": []}
    outputs = fields.row.get("output")
    for kind, other in (("id", "title"), ("title", "id")):
        where = f"{fields.where}: supporting_{kind}s"
        value = _restored(fields.get(f"supporting_{kind}s", take=True), _PRINTED_FACTS, where)
        if value is None and kind == "title" and isinstance(outputs, list):
            # KILT lists sets of pages, any one of which is enough.
            value = next(filter(None, (_lookup(output, "provenance") for output in outputs)), None)
        match value:
            case {"title": titles}:  # HotpotQA on the hub
                value = titles
            case [[_, _], *_]:  # HotpotQA and 2Wiki: a title and a sentence number
                value = [fact[:1] if isinstance(fact, list) else fact for fact in value]
            case [dict(), *_] if all(isinstance(item, dict) for item in value):
                documents = [_Fields(where, item, fields.columns) for item in value]
                kind = kind if documents[0].column(kind) else other
                value = [document.text(kind) for document in documents if document.require(kind)]
            case _:
                found[kind] += _texts(value, where)
                continue
        found[kind] += dict.fromkeys(_texts(value, where))
    return found["id"], found["title"]


def _paragraphs(fields: _Fields) -> list[tuple[Passage, bool]] | None:
    """A row's paragraphs, each with whether it is marked as evidence. None if the shape is unknown."""
    where = f"{fields.where}: paragraph"
    match value := fields.get("paragraphs") or []:
        case str(text) if not text.startswith(("[[", "[{", "{")):  # those are structures printed into a cell
            value = [{"text": text, "is_supporting": True}]
        case {"title": [*titles], "sentences": [*texts]} | {"title": [*titles], "content": [*texts]}:
            value = list(zip(titles, texts))
    if not isinstance(value, list):
        return None
    article = fields.text("title").replace("_", " ") if value else ""  # SQuAD writes Nikola_Tesla
    found = []
    for item in value:
        marks = item if isinstance(item, dict) else {}
        match item:
            case [title, body]:
                pass
            case {"paragraph_text": body} | {"text": body} | {"context": body} | str(body):
                title = marks.get("title", article)
            case _:
                return None
        title = _text(title, where)
        sentences = [_text(part, where) for part in (body if isinstance(body, list) else [body])]
        if text := " ".join(filter(None, sentences)):
            # Named by content, so that every file that holds a paragraph agrees on its id.
            found.append((Passage(digest(title, text), title, text), marks.get("is_supporting") is True))
    return found


# Passages

_MARKDOWN = (".md", ".markdown", ".mdx")
_PROSE = (*_MARKDOWN, ".rst", ".txt")
# Fenced code is matched too, so that a # in it, which is a comment, is no heading.
_HEADING = re.compile(r"^(```|~~~)(?s:.*?)(?:^\1|\Z)|^ {0,3}#{1,6}[ \t]+(?P<heading>[^\r\n]*)", re.MULTILINE)


def read_passages(
    paths: str | list[str], columns: Columns = None, chunk_words: int = 100
) -> Iterator[Passage]:
    """The passages of corpus files, folders of text, and question files that carry their paragraphs.

    A corpus file gives one passage a row, in order, because a ready-made index knows only row numbers.
    """
    numbers = count()
    seen: set[str] = set()
    for path in [paths] if isinstance(paths, str) else paths:
        if is_prose(local := files.resolve(path), columns):
            yield from _prose_passages(local, chunk_words)
        elif carries_paragraphs(path, columns):
            yield from _carried_passages(path, columns, seen)
        else:
            empty = 0
            for index, (where, row) in enumerate(read_table(path)):
                fields = _Fields(where, row, columns)
                if index == 0:
                    fields.check_mapping("title", "text")
                passage = _passage(fields, next(numbers))
                empty += not passage.text
                yield passage
            if empty:
                warn(f"{path}: {empty} passages have no text")


def carries_paragraphs(path: str, columns: Columns = None) -> bool:
    """Whether this is a question file that can supply its own corpus."""
    for where, row in _question_rows(path):
        fields = _Fields(where, row, columns)
        if not fields.column("question"):
            break
        if _paragraphs(fields):
            return True
    return False


def _carried_passages(path: str, columns: Columns, seen: set[str]) -> Iterator[Passage]:
    for where, row in read_table(path):
        fields = _Fields(where, row, columns)
        if (paragraphs := _paragraphs(fields)) is None:
            raise UserError(f"{where} holds its paragraphs in an unknown shape; make it like the other rows")
        if not paragraphs and not fields.column("question") and fields.get("text"):
            raise UserError(f"{where} is a passage among questions; list each kind of file in data.corpus")
        for passage, _ in paragraphs:
            if passage.id not in seen:
                seen.add(passage.id)
                yield passage


def _passage(fields: _Fields, number: int) -> Passage:
    column = fields.require("text")
    where = f"{fields.where}: {column}"
    title, text = fields.text("title"), fields.get("text")
    if isinstance(text, list):  # KILT: a line a paragraph, the first of them the title
        lines = [_text(line, where) for line in text]
        text = " ".join(re.sub(r"^(Section|BULLET)::::", "", line) for line in lines if line != title)
    if column == "contents" and isinstance(text, str):
        heading, body = split_contents(text)
        if title in ("", heading):
            title, text = _text(heading, where), body
    return Passage(fields.take_id(number) or f"row-{number}", title, _text(text, where))


def split_contents(contents: str) -> tuple[str, str]:
    """Search-R1's `contents` is a title, often in CSV quotes, then a line break, then the text."""
    title, newline, text = contents.partition("\n")
    if not newline:
        return "", contents
    quoted = re.fullmatch(r'"(.*)"', title.strip())
    return quoted[1].replace('""', '"') if quoted else title.strip(), text


def is_prose(local: Path, columns: Columns = None) -> bool:
    if local.is_dir() or local.suffix.lower() != ".txt":
        found = list_files(local)
        # A README may describe a folder of tables.
        if any(stem(file.name) != file.name and file.suffix != ".txt" for file in found):
            found = [file for file in found if file.stem.upper() != "README"]
        return any(file.suffix.lower() in _PROSE for file in found)
    with suppress(UserError):  # Excel saves tables as .txt
        where, row = next(read_table(str(local)))
        return len(row) < 2 or not _Fields(where, row, columns).column("text")
    return True


def _prose_passages(local: Path, chunk_words: int) -> Iterator[Passage]:
    empty = True
    for file in list_files(local):
        text = files.read_document(file) if file.suffix.lower() in _PROSE else ""
        if not (text := unicodedata.normalize("NFC", text).strip()):
            warn(f"skipped {file}, which is empty, or not text or Markdown")
            continue
        text = re.sub(r"\r\n?", "\n", text)
        heading = re.match(r"(?s:---\s.*?\n---\s++)?# +([^\r\n]+)", text)  # perhaps after front matter
        title = _text(_heading_text(heading[1]) if heading else file.stem, f"{file}: the title")
        name = _text(file.relative_to(local.parent).as_posix(), str(file))
        if file.suffix.lower() in _MARKDOWN:  # a heading stands as a sentence of its own
            text = _HEADING.sub(lambda m: m[0] if m[1] else f"\n{_heading_text(m['heading'])}\n", text)
        for number, chunk in enumerate(_chunks(text, chunk_words)):
            empty = False
            yield Passage(f"{name}#{number}", title, chunk)
    if empty:
        raise UserError(f"{local} holds no text that can be read; check the path")


def _heading_text(heading: str) -> str:
    """`C# ##` is `C#`."""
    words, _, last = heading.strip().rpartition(" ")
    return heading if last.strip("#") else words


def _chunks(text: str, size: int) -> list[str]:
    """Runs of up to `size` words. A sentence is cut only if it is longer than that by itself."""
    chunks: list[list[str]] = []
    for sentence in re.split(r"(?<=[.!?])\s+|\n[ \t]*\n", text):
        words = sentence.split()
        for start in range(0, len(words), size):
            piece = words[start : start + size]
            if not chunks or len(chunks[-1]) + len(piece) > size:
                chunks.append([])
            chunks[-1] += piece
    return [" ".join(chunk) for chunk in chunks]
