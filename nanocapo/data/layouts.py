"""From rows to tasks and passages, in the layouts that the field's data sets use.

A layout is known by its columns, which support/corpus/columns.py names.
"""

import ast
import json
import re
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from nanocapo.data.files import (
    MAX_ROW_CHARS,
    Row,
    column_name,
    list_files,
    read_document,
    read_table,
    resolve,
)
from nanocapo.errors import UserError, warn
from nanocapo.records import Passage, Task
from nanocapo.storage import digest, well_formed

# Only the layouts' own shapes, since a gold answer may itself be JSON or a matrix.
ANSWERS = re.compile(r"""\[?\{(?s:.*?)["'](answer_start|aliases|target)["']:""")  # SQuAD, TriviaQA, Search-R1
FACTS = re.compile(r"""\[\[["']|\[array\(|\{["'](title|sent_id)["']:""")  # HotpotQA, 2Wiki


def restored(cell: Any, shape: re.Pattern[str], where: str, column: str) -> Any:
    """The structure that a cell was printed from, if it has this shape; else the cell."""
    if not (isinstance(cell, str) and shape.match(cell.strip())):
        return cell
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(cell.strip())
    raise UserError(f"{where}: {column} holds a printed structure that cannot be read; save it as JSONL")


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


def read_tasks(
    path: str,
    columns: dict[str, str] | None = None,
    dataset: str = "",
    own_ids: bool = False,
    indexed: bool = True,
) -> list[Task]:
    """The questions of one file. Rows that name no data set get `dataset`, or else the file's stem.

    Where ids are empty or repeated the rows are numbered instead; with `own_ids`, that is an error.
    Unless its paragraphs are `indexed`, no search will return their ids, so only their titles are evidence.
    """
    return tasks_from_rows(_question_rows(path), path, columns, dataset or stem(path), own_ids, indexed)


def tasks_from_rows(
    rows: Iterable[tuple[str, Row]],
    path: str,
    columns: dict[str, str] | None,
    dataset: str,
    own_ids: bool = False,
    indexed: bool = True,
) -> list[Task]:
    """Each row comes with its place, for messages."""
    names = column_names(columns)
    tasks: dict[int, Task] = {}  # by row number
    places: dict[tuple[str, str], str] = {}
    unanswerable = 0
    bad_id = ""  # the first
    for number, (where, row) in enumerate(rows):
        if number == 0:
            warn_of_unused(columns, ["question", "answers", "dataset"], row, where)
        if _is_unanswerable(row):
            unanswerable += 1
            continue
        task = tasks[number] = _task(row, names, where, str(number), dataset, indexed)
        if not task.id:
            bad_id = bad_id or f"{where} has an empty id"
        elif earlier := places.get((task.dataset, task.id)):
            bad_id = bad_id or f"{where} repeats the id {task.id[:60]!r} of {earlier}"
        places[task.dataset, task.id] = where

    if not tasks:
        raise UserError(f"{path} has no question that can be answered; check the path")
    if bad_id and own_ids:
        raise UserError(f"{bad_id}, and predictions are matched by id; give each row its own")
    if bad_id:
        warn(f"{bad_id}, so the rows are numbered instead, from 0")
        for number, task in tasks.items():
            task.id = str(number)
    if unanswerable:
        warn(f"{path}: left out {unanswerable} questions that are marked as unanswerable")
    for task in tasks.values():
        if re.fullmatch(r"\d{3,}\.0", task.answers[0]):
            warn(
                f"{path}: the answer {task.answers[0]} is scored as text; if the .0 is an export's, remove it"
            )
            break
    if len({task.id for task in tasks.values()}) < len(tasks):  # merged sets may each start at test_0
        for task in tasks.values():
            task.id = f"{task.dataset}/{task.id}"
    return list(tasks.values())


def read_passages(
    paths: str | list[str], columns: dict[str, str] | None = None, chunk_words: int = 100
) -> Iterator[Passage]:
    """The passages of corpus files, folders of text, and question files that carry their paragraphs.

    A corpus file gives one passage a row, in order, because a ready-made index knows only row numbers.
    """
    names = column_names(columns)
    numbers = count()
    seen: set[str] = set()
    for path in [paths] if isinstance(paths, str) else paths:
        if is_prose(local := resolve(path), names["text"]):
            yield from prose_passages(local, chunk_words)
        elif carries_paragraphs(path, columns):
            for passage in _carried_passages(path, names):
                if passage.id not in seen:
                    seen.add(passage.id)
                    yield passage
        else:
            empty = 0
            for index, (where, row) in enumerate(read_table(path)):
                if index == 0:
                    warn_of_unused(columns, ["title", "text"], row, where)
                passage = _passage(row, names, where, str(next(numbers)))
                empty += not passage.text
                yield passage
            if empty:
                warn(f"{path}: {empty} passages have no text")


def carries_paragraphs(path: str, columns: dict[str, str] | None = None) -> bool:
    """Whether this is a question file that can supply its own corpus."""
    names = column_names(columns)
    for where, row in _question_rows(path):
        if not find(row, names["question"]):
            break
        if _paragraphs(row, names, where):
            return True
    return False


def split_contents(contents: str) -> tuple[str, str]:
    """Search-R1's `contents` is a title, often in CSV quotes, then a line break, then the text."""
    title, newline, text = contents.partition("\n")
    if not newline:
        return "", contents
    title = title.strip()
    if len(title) > 1 and title[0] == title[-1] == '"':
        title = title[1:-1].replace('""', '"')
    return title, text


def stem(path: str) -> str:
    """`data/nq.v2.jsonl.gz` gives `nq.v2`."""
    return re.sub(r"(?i)(\.(jsonl?|ndjson|[ct]sv|txt|parquet|tar|t?gz|bz2|xz))+$", "", Path(path).name)


# Questions


def _question_rows(path: str) -> Iterator[tuple[str, Row]]:
    """One row a question. SQuAD nests them in paragraphs, and those in articles."""
    for where, row in read_table(path):
        match row:
            case {"paragraphs": [{"qas": _}, *_] as paragraphs}:
                for index, paragraph in enumerate(paragraphs, 1):
                    place = f"{where}, paragraph {index}"
                    questions = paragraph.get("qas") if isinstance(paragraph, dict) else None
                    if not isinstance(questions, list) or not all(isinstance(q, dict) for q in questions):
                        raise UserError(f"{place} has no list of questions under qas; add one")
                    shared = {"title": row.get("title"), "context": paragraph.get("context")}
                    yield from ((place, question | shared) for question in questions)
            case _:
                yield where, row


def _is_unanswerable(row: Row) -> bool:
    """In a CSV, a flag is the text True, TRUE or true."""
    impossible = str(row.get("is_impossible")).strip().lower()
    answerable = str(row.get("answerable")).strip().lower()
    return impossible == "true" or answerable == "false"


def _task(row: Row, names: Columns, where: str, number: str, dataset: str, indexed: bool) -> Task:
    question = _take_question(row, names, where)
    provenance = _provenance(row.get("output"))
    if "masks" in row and not find(row, names["answers"]):  # a cloze task: see Task.answer_parts
        row["masks"] = as_texts(row["masks"], where, "masks")
        answers = ["; ".join(row["masks"])]
    else:
        column = find_required(row, names, "answers", where)
        given = restored(take(row, column), ANSWERS, where, column)
        answers = as_texts(given, where, column)
    answers += as_texts(row.pop("answer_aliases", None), where, "answer_aliases")
    if not question or not any(answers):
        raise UserError(f"{where} has no {'answer' if question else 'question'}; fill it or remove the row")

    ids = as_texts(take(row, find(row, names["supporting_ids"])), where, "supporting_ids")
    titles = _supporting_titles(take(row, find(row, names["supporting_titles"])), where) or provenance
    if paragraphs := _paragraphs(row, names, where):
        take(row, find(row, names["paragraphs"]))
        gold = [passage for passage, marked in paragraphs if marked]
        gold = gold or [passage for title in titles for passage, _ in paragraphs if passage.title == title]
        if indexed and not ids:
            ids = list(dict.fromkeys(passage.id for passage in gold))
        titles = titles or [passage.title for passage in gold if passage.title]
    return Task(
        id=take_id(row, names, where, number),
        question=question,
        answers=list(dict.fromkeys(filter(None, answers))),
        dataset=as_text(take(row, find(row, names["dataset"])), where, "dataset") or dataset,
        supporting_ids=ids,
        supporting_titles=titles,
        extra=json.loads(json.dumps(row, default=str), parse_constant=lambda _: None),  # dates, NaN
    )


def _take_question(row: Row, names: Columns, where: str) -> str:
    """Another trainer's chat messages are dropped, since a harness writes its own."""
    messages = row.pop("prompt") if isinstance(row.get("prompt"), list) else []
    asked = [m.get("content") for m in messages if isinstance(m, dict) and m.get("role") == "user"]
    if asked and get(row, find(row, names["question"])) is None:
        return as_text(asked[-1], where, "prompt")
    return as_text(take(row, find_required(row, names, "question", where)), where, "question")


def _provenance(outputs: Any) -> list[str]:
    """KILT lists sets of pages, any one of which is enough. These are the titles of the first."""
    for output in outputs if isinstance(outputs, list) else []:
        match output:
            case {"provenance": [{"title": str()}, *_] as pages}:
                return list(dict.fromkeys(str(get(page, "title")) for page in pages))
    return []


def _supporting_titles(value: Any, where: str) -> list[str]:
    value = restored(value, FACTS, where, "supporting_titles")
    match value:
        case {"title": titles}:  # HotpotQA on the hub
            pass
        case [[_, _], *_]:  # HotpotQA and 2Wiki: a title and a sentence number
            titles = [fact[:1] if isinstance(fact, list) else fact for fact in value]
        case _:
            return as_texts(value, where, "supporting_titles")
    return list(dict.fromkeys(as_texts(titles, where, "supporting_titles")))


def _paragraphs(row: Row, names: Columns, where: str) -> list[tuple[Passage, bool]] | None:
    """A row's paragraphs, each with whether it is marked as evidence. None if the shape is unknown."""
    if not (value := get(row, find(row, names["paragraphs"]))):
        return []
    # SQuAD's titles are page addresses, such as Nikola_Tesla.
    article = as_text(get(row, find(row, names["title"])), where, "title").replace("_", " ")
    match value:
        case str(text) if not text.startswith(("[[", "[{", "{")):  # those are structures printed into a cell
            items: list[Any] = [{"text": text, "is_supporting": True}]
        case {"title": list(titles), "sentences": list(texts)} | {
            "title": list(titles),
            "content": list(texts),
        }:
            items = list(zip(titles, texts))
        case list(items):
            pass
        case _:
            return None
    found = []
    for item in items:
        marks = item if isinstance(item, dict) else {}
        match item:
            case [title, body]:
                pass
            case {"paragraph_text": body} | {"text": body} | {"context": body} | str(body):
                title = marks.get("title", article)
            case _:
                return None
        parts = body if isinstance(body, list) else [body]
        sentences = (as_text(part, where, "paragraph") for part in parts)
        title = as_text(title, where, "title")
        text = " ".join(filter(None, sentences))
        if text:  # named by content, so that every file that holds a paragraph agrees on its id
            found.append((Passage(digest(title, text), title, text), marks.get("is_supporting") is True))
    return found


# Passages


def _carried_passages(path: str, names: Columns) -> Iterator[Passage]:
    for where, row in read_table(path):
        if (paragraphs := _paragraphs(row, names, where)) is None:
            raise UserError(f"{where} holds its paragraphs in an unknown shape; make it like the other rows")
        if not paragraphs and not find(row, names["question"]) and get(row, find(row, names["text"])):
            raise UserError(f"{where} is a passage among questions; list each kind of file in data.corpus")
        yield from (passage for passage, _ in paragraphs)


def _passage(row: Row, names: Columns, where: str, number: str) -> Passage:
    column = find_required(row, names, "text", where)
    title = as_text(get(row, find(row, names["title"])), where, "title")
    text = get(row, column)
    if isinstance(text, list):  # KILT: a line a paragraph, the first of them the title
        lines = [as_text(line, where, column) for line in text]
        text = " ".join(re.sub(r"^(Section|BULLET)::::", "", line) for line in lines if line != title)
    if column == "contents" and isinstance(text, str):
        heading, body = split_contents(text)
        if title in ("", heading):
            title = as_text(heading, where, "title")
            text = body
    return Passage(take_id(row, names, where, number) or f"row-{number}", title, as_text(text, where, column))
