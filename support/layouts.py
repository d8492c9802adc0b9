"""From rows to tasks and passages, in the layouts that the field's data sets use.

A layout is known by its columns. To read a new one, add its names to `COLUMNS`.
"""

import ast
import json
import re
import unicodedata
from collections.abc import Iterable, Iterator
from itertools import count
from pathlib import Path
from typing import Any

from support.errors import UserError, warn
from support.files import MAX_ROW_CHARS, Row, column_name, list_files, read_document, read_table, resolve
from support.records import Passage, Task
from support.storage import digest

Columns = dict[str, list[str]]

# Ours: theirs. The first that a row fills is taken, and a dot looks inside an object.
COLUMNS: Columns = {
    "id": ["id", "_id", "qid", "question_id", "docid", "doc_id"],
    "question": ["question", "query", "questions", "extra_info.question"],
    "answers": ["golden_answers", "answers", "answer", "ground_truth", "reward_model.ground_truth"],
    "dataset": ["dataset", "data_source"],
    "supporting_ids": ["supporting_ids"],
    "supporting_titles": ["supporting_titles", "supporting_facts", "metadata.supporting_facts"],
    "paragraphs": ["paragraphs", "context", "ctxs", "metadata.context"],
    "title": ["title"],
    "text": ["text", "contents", "content", "passage", "body", "context"],
}
TEXT_SUFFIXES = (".md", ".markdown", ".mdx", ".rst", ".txt")

_QUOTED = r"""(?:"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+')"""
_PRINTED_LIST = re.compile(rf"\[\s*+(?:{_QUOTED}[\s,]*+)++\]")
_SURROGATE = re.compile("[\ud800-\udfff]")


def read_tasks(path: str, columns: dict[str, str] | None = None, dataset: str = "") -> list[Task]:
    """The questions of one file. Rows that name no data set get `dataset`, or else the file's stem."""
    return tasks_from_rows(_question_rows(path), path, columns, dataset or stem(path))


def tasks_from_rows(
    rows: Iterable[tuple[str, Row]], path: str, columns: dict[str, str] | None, dataset: str
) -> list[Task]:
    """Each row comes with its place, for messages."""
    names = _names(columns)
    tasks: list[Task] = []
    places: dict[tuple[str, str], str] = {}
    unanswerable = 0
    for number, (where, row) in enumerate(rows):
        if number == 0:
            _warn_of_unused(columns, ["question", "answers", "dataset"], row, where)
        if row.get("is_impossible") is True or row.get("answerable") is False:
            unanswerable += 1
            continue
        task = _task(row, names, where, str(number), dataset)
        if earlier := places.get((task.dataset, task.id)):
            raise UserError(f"{where} repeats the id {task.id[:60]!r} of {earlier}; give each row its own")
        places[task.dataset, task.id] = where
        tasks.append(task)
    if not tasks:
        raise UserError(f"{path} has no question that can be answered; check the path")
    if unanswerable:
        warn(f"{path}: left out {unanswerable} questions that are marked as unanswerable")
    if odd := next((task for task in tasks if re.fullmatch(r"\d{3,}\.0", task.answers[0])), None):
        warn(f"{path}: the answer {odd.answers[0]} is scored as text; if an export added the .0, remove it")
    if len({task.id for task in tasks}) < len(tasks):  # Search-R1 merges sets that each start at test_0
        for task in tasks:
            task.id = f"{task.dataset}/{task.id}"
    return tasks


def read_passages(
    paths: str | list[str], columns: dict[str, str] | None = None, chunk_words: int = 100
) -> Iterator[Passage]:
    """The passages of corpus files, folders of text, and question files that carry their paragraphs.

    A corpus file gives one passage a row, in order, because a ready-made index knows only row numbers.
    """
    names, numbers = _names(columns), count()
    seen: set[str] = set()
    for path in [paths] if isinstance(paths, str) else paths:
        if _is_prose(local := resolve(path)):
            yield from _prose_passages(local, chunk_words)
        elif carries_paragraphs(path, columns):
            for passage in _carried_passages(path, names):
                if passage.id not in seen:
                    seen.add(passage.id)
                    yield passage
        else:
            empty = 0
            for index, (where, row) in enumerate(read_table(path)):
                if index == 0:
                    _warn_of_unused(columns, ["title", "text"], row, where)
                passage = _passage(row, names, where, str(next(numbers)))
                empty += not passage.text
                yield passage
            if empty:
                warn(f"{path}: {empty} passages have no text")


def carries_paragraphs(path: str, columns: dict[str, str] | None = None) -> bool:
    """Whether this is a question file that can supply its own corpus."""
    names = _names(columns)
    for where, row in _question_rows(path):
        if not _find(row, names["question"]):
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


def _task(row: Row, names: Columns, where: str, number: str, dataset: str) -> Task:
    question = _text(_take(row, _require(row, names, "question", where)), where, "question")
    if "masks" in row and not _find(row, names["answers"]):  # RAMP: all the spans together are one answer
        row["masks"] = _texts(row["masks"], where, "masks")
        answers = ["; ".join(row["masks"])]
    else:
        column = _require(row, names, "answers", where)
        answers = _texts(_take(row, column), where, column)
    answers += _texts(row.pop("answer_aliases", None), where, "answer_aliases")
    if not question or not any(answers):
        raise UserError(f"{where} has no {'answer' if question else 'question'}; fill it or remove the row")

    ids = _texts(_take(row, _find(row, names["supporting_ids"])), where, "supporting_ids")
    titles = _supporting_titles(_take(row, _find(row, names["supporting_titles"])), where)
    if paragraphs := _paragraphs(row, names, where):
        _take(row, _find(row, names["paragraphs"]))
        gold = [passage for passage, marked in paragraphs if marked]
        gold = gold or [passage for title in titles for passage, _ in paragraphs if passage.title == title]
        ids = ids or list(dict.fromkeys(passage.id for passage in gold))
        titles = titles or [passage.title for passage in gold if passage.title]
    if isinstance(row.get("prompt"), list):  # another trainer's chat messages; a harness writes its own
        del row["prompt"]
    return Task(
        id=_id(row, names, where, number),
        question=question,
        answers=list(dict.fromkeys(filter(None, answers))),
        dataset=_text(_take(row, _find(row, names["dataset"])), where, "dataset") or dataset,
        supporting_ids=ids,
        supporting_titles=titles,
        extra=json.loads(json.dumps(row, default=str), parse_constant=lambda _: None),  # dates, NaN
    )


def _supporting_titles(value: Any, where: str) -> list[str]:
    match value:
        case {"title": titles}:  # HotpotQA on the hub
            pass
        case [[_, _], *_]:  # HotpotQA and 2Wiki: a title and a sentence number
            titles = [fact[:1] if isinstance(fact, list) else fact for fact in value]
        case _:
            return _texts(value, where, "supporting_titles")
    return list(dict.fromkeys(_texts(titles, where, "supporting_titles")))


def _paragraphs(row: Row, names: Columns, where: str) -> list[tuple[Passage, bool]] | None:
    """A row's paragraphs, each with whether it is marked as evidence. None if the shape is unknown."""
    if not (value := _get(row, _find(row, names["paragraphs"]))):
        return []
    # SQuAD's titles are page addresses, such as Nikola_Tesla.
    article = _text(_get(row, _find(row, names["title"])), where, "title").replace("_", " ")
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
        sentences = (_text(part, where, "paragraph") for part in (body if isinstance(body, list) else [body]))
        title, text = _text(title, where, "title"), " ".join(filter(None, sentences))
        if text:  # named by content, so that every file that holds a paragraph agrees on its id
            found.append((Passage(digest(title, text), title, text), marks.get("is_supporting") is True))
    return found


# Passages


def _carried_passages(path: str, names: Columns) -> Iterator[Passage]:
    for where, row in read_table(path):
        if (paragraphs := _paragraphs(row, names, where)) is None:
            raise UserError(f"{where} holds its paragraphs in an unknown shape; make it like the other rows")
        yield from (passage for passage, _ in paragraphs)


def _passage(row: Row, names: Columns, where: str, number: str) -> Passage:
    column = _require(row, names, "text", where)
    title, text = _text(_get(row, _find(row, names["title"])), where, "title"), _get(row, column)
    if column == "contents" and isinstance(text, str):
        heading, body = split_contents(text)
        if title in ("", heading):
            title, text = _text(heading, where, "title"), body
    return Passage(_id(row, names, where, number), title, _text(text, where, column))


def _is_prose(local: Path) -> bool:
    if local.is_dir():
        return any(file.suffix.lower() in TEXT_SUFFIXES for file in list_files(local))
    if local.suffix.lower() != ".txt":
        return local.suffix.lower() in TEXT_SUFFIXES
    try:  # Excel saves tables as .txt
        _, row = next(read_table(str(local)))
    except UserError:
        return True
    return len(row) < 2 or not _find(row, COLUMNS["text"])


def _prose_passages(local: Path, chunk_words: int) -> Iterator[Passage]:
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
        title = _text(heading[1] if heading else file.stem, str(file), "title")
        name = _text(file.relative_to(local.parent).as_posix(), str(file), "name")
        for number, chunk in enumerate(_chunks(text, chunk_words)):
            total += 1
            yield Passage(f"{name}#{number}", title, chunk)
    if not total:
        raise UserError(f"{local} holds no text that can be read; check the path")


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


# Columns and cells


def _names(columns: dict[str, str] | None) -> Columns:
    names = dict(COLUMNS)
    for ours, theirs in (columns or {}).items():
        if ours not in COLUMNS:
            raise UserError(f"data.columns has no key {ours!r}; use one of {', '.join(COLUMNS)}")
        names[ours] = [column_name(theirs), *COLUMNS[ours]]
    return names


def _warn_of_unused(columns: dict[str, str] | None, roles: list[str], row: Row, where: str) -> None:
    """One mapping serves all of a run's files, so a file may lack a mapped column. So may a typo."""
    for ours, theirs in (columns or {}).items():
        if ours in roles and not _find(row, [column_name(theirs)]):
            warn(f"{where} has no column {theirs!r} (data.columns.{ours}); trying the usual names")


def _find(row: Row, candidates: list[str]) -> str:
    """The first of these columns that the row fills, else the first that it has, else ""."""
    filled = (name for name in candidates if _get(row, name) is not None)
    return next(filled, "") or next((name for name in candidates if name in row), "")


def _require(row: Row, names: Columns, ours: str, where: str) -> str:
    if column := _find(row, names[ours]):
        return column
    found = ", ".join(repr(name[:30]) for name in list(row)[:10])
    mend = f"put the column names first, or set data.columns.{ours}"
    raise UserError(f"{where} has no {ours} column (it has {found or 'none'}); {mend}")


def _get(row: Any, column: str) -> Any:
    if not isinstance(row, dict) or not column:
        return None
    outer, _, inner = column.partition(".")
    return row[column] if column in row else _get(row.get(outer), inner)


def _take(row: Row, column: str) -> Any:
    """Remove a column that `_find` found, so that what remains of the row is the task's `extra`."""
    if not column:
        return None
    outer, _, inner = column.partition(".")
    return row.pop(column) if column in row else _take(row[outer], inner)


def _id(row: Row, names: Columns, where: str, number: str) -> str:
    if not (column := _find(row, names["id"])):
        return number
    if not (value := _text(_take(row, column), where, column)):
        raise UserError(f"{where} has an empty {column}; fill it, or remove the column")
    return value


def _text(value: Any, where: str, column: str) -> str:
    if isinstance(value, str):
        if len(value) > MAX_ROW_CHARS:
            raise UserError(f"{where}: {column} is over {MAX_ROW_CHARS:,} characters; split the row")
        if not value.isascii():  # half an emoji is valid JSON, but tokenizers reject it
            value = unicodedata.normalize("NFC", _SURROGATE.sub("\ufffd", value))
        return value.strip()
    if isinstance(value, dict | list | tuple | bytes):
        raise UserError(f"{where}: {column} is a {type(value).__name__}, not text; check data.columns")
    if value is None or value != value:  # NaN is how pandas writes a gap
        return ""
    if isinstance(value, float) and value.is_integer():  # and a gap turns its column's 1990 into 1990.0
        return str(int(value))
    return str(value).lower() if isinstance(value, bool) else str(value)


def _texts(value: Any, where: str, column: str) -> list[str]:
    """One value or several, however the layout wraps them."""
    match value:
        case {"text": inner} | {"target": inner}:  # SQuAD; Search-R1
            return _texts(inner, where, column)
        case {"value": first, "aliases": others}:  # TriviaQA
            return _texts([first, others], where, column)
        case str() if (items := _list_in_cell(value.strip(), plural=column.endswith("s"))) is not None:
            return _texts(items, where, column)
        case list():
            texts = []
            for item in value:
                nested = isinstance(item, dict | list)
                texts += _texts(item, where, column) if nested else [_text(item, where, column)]
        case _:
            texts = [_text(value, where, column)]
    return list(filter(None, texts))


def _list_in_cell(cell: str, plural: bool) -> list[Any] | None:
    """A list as JSON, Python or NumPy prints one. Under `answer`, "[1, 2]" is an answer, not two."""
    if plural and re.fullmatch(r"\[[\d\s,]*\]", cell):
        return re.findall(r"\d+", cell)
    if not _PRINTED_LIST.fullmatch(cell):
        return None
    try:
        # One at a time, since NumPy prints no commas and Python would join its strings.
        items = re.findall(_QUOTED, cell)
        return [json.loads(item) if item[0] == '"' else ast.literal_eval(item) for item in items]
    except (ValueError, SyntaxError):
        return None
