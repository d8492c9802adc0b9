"""From rows to tasks and passages, in the layouts that the field's data sets use.

A layout is known by its columns, which support/corpus/columns.py names.
"""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import count
from pathlib import Path
from typing import Any

from support.corpus import _printed
from support.corpus.columns import (
    Columns,
    as_text,
    as_texts,
    column_names,
    find,
    find_required,
    get,
    take,
    take_id,
    warn_of_unused,
)
from support.corpus.files import Row, read_table, resolve
from support.corpus.prose import is_prose, prose_passages
from support.errors import UserError, warn
from support.records import Passage, Task
from support.storage import digest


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
        given = _printed.restored(take(row, column), _printed.ANSWERS, where, column)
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
    value = _printed.restored(value, _printed.FACTS, where, "supporting_titles")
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
