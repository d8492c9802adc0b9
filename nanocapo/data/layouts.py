"""From rows to tasks and passages, in the layouts that the field's data sets use.

For a new layout, add its column names to `COLUMNS`, and any new shape to `_texts` or `_paragraphs`.
"""

import ast
import html
import json
import re
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, count
from pathlib import Path
from string import ascii_uppercase
from typing import Any
from urllib.parse import unquote

from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode
from mdit_py_plugins.front_matter import front_matter_plugin

from nanocapo.data import files
from nanocapo.data.files import MAX_ROW_CHARS, Cell, Row, Rows, column_name, list_files, located
from nanocapo.errors import UserError, warn, warn_once
from nanocapo.records import Passage, Task
from nanocapo.storage import digest, well_formed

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

Columns = dict[str, str] | None  # data.columns: a field, and the user's name for its column


@dataclass
class _Fields:
    """A row, read by field. A column that is taken leaves the row, and what remains is a task's `extra`."""

    row: Row
    names: dict[str, list[str]]  # COLUMNS, with the user's names first

    def column(self, field: str) -> str:
        """The first of the field's columns that the row fills, else the first that it has, else ""."""
        unfilled = ""
        for name in self.names[field]:
            if _lookup(self.row, name) is not None:
                return name
            if name in self.row:
                unfilled = unfilled or name
        return unfilled

    def require(self, field: str) -> str:
        if column := self.column(field):
            return column
        fix = f"put the column names first, or set data.columns.{field}"
        raise UserError(f"no {field} column among {list(self.row)!r:.200}; {fix}")

    def get(self, field: str, take: bool = False) -> Any:
        return _lookup(self.row, self.column(field), take)

    def text(self, field: str, take: bool = False) -> str:
        return _text(self.get(field, take))

    def take_id(self, number: int) -> str:
        return self.text("id", take=True) if self.column("id") else str(number)


Table = Iterator[tuple[str, _Fields]]  # each row with its place


def _table(path: str, columns: Columns, expected: Sequence[str] = (), rows: Rows | None = None) -> Table:
    """One mapping serves all of a run's files, so an `expected` field's column may be absent, or a typo."""
    names = dict(COLUMNS)
    mapped = []
    for field, name in (columns or {}).items():
        if field not in COLUMNS:
            raise UserError(f"data.columns has no key {field!r}; use one of {', '.join(COLUMNS)}")
        names[field] = [column_name(name), *COLUMNS[field]]
        if field in expected:
            mapped.append(column_name(name))
    for where, row in rows or files.read_table(path, known=set(chain(*names.values()))):
        for name in mapped:
            if name not in row and _lookup(row, name) is None:
                warn_once(f"{path} has rows with no column {name!r} (data.columns); trying the usual names")
        yield where, _Fields(row, names)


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
_YES_OR_NO = {"true": "yes", "false": "no"}
# An item of a printed list: in straight quotes, in a word processor's curly ones, or a number.
_ITEM = r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'|[“„][^“”]*+[”“]|‘.*?’(?=\s*+[,\]])|-?\d++(?:\.\d++)?"""


def _text(value: Any) -> str:
    match value:
        case str() if len(value) > MAX_ROW_CHARS:
            raise UserError(f"a value is over {MAX_ROW_CHARS:,} characters; split the row")
        case str() if not value.isascii():
            value = unicodedata.normalize("NFC", well_formed(value))
        case dict() | list() | tuple() | bytes():
            raise UserError(f"{value!r:.60} is not text; check data.columns")
        case bool():
            value = json.dumps(value)
        case float() if value.is_integer():  # in pandas, a gap turns its column's 1990 into 1990.0
            value = int(value)
    if value is None or value != value:  # and the gap itself is NaN
        return ""
    return str(value).strip()


def _texts(value: Any, plural: bool = True) -> list[str]:
    """One value or several, however the layout wraps them."""
    if isinstance(value, dict):
        value = {key.lower(): inner for key, inner in value.items()}
    match value:
        case {"text": inner} | {"target": inner} | {"answer": inner}:  # SQuAD; Search-R1; KILT
            return _texts(inner)
        case {"provenance": _}:  # KILT's evidence for no answer in particular
            return []
        case {"value": first, "aliases": others}:  # TriviaQA
            value = [first, others]
        case Cell():
            value = _quoted_list(value) or _typed_list(value.strip(), plural)
        case str():
            value = _quoted_list(value) or value
    if not isinstance(value, list):
        value = [_text(value)]
    texts = []
    for item in value:
        if isinstance(item, dict | list):
            texts += _texts(item)
        else:
            texts += _text(item).split("<|answer_split|>")
    return [text.strip() for text in texts if text.strip()]


def _quoted_list(text: str) -> list[str]:
    """The items of a list of strings as JSON, Python or NumPy prints one; none if it is other text."""
    if re.search("[\"'“‘„]", text) and re.fullmatch(rf"\s*+\[\s*+(?:(?:{_ITEM})[\s,]*+)++\]\s*", text):
        # One at a time, since NumPy prints no commas and Python would join its strings.
        with suppress(ValueError, SyntaxError):
            return [_unquoted(item) for item in re.findall(_ITEM, text)]
    return []


def _typed_list(cell: str, plural: bool) -> list[str]:
    """The items of `[a, b]`. Unless the column's name is `plural`, the whole cell is an answer too."""
    if not re.fullmatch(r"\[[^\[\]]*+\]", cell):
        return [cell]
    inside = cell[1:-1]
    if re.fullmatch(r"[\d\s,.+-]*", inside):  # under `answer`, "[1, 2]" is an interval
        separator = r",\s+" if ", " in cell else r"[\s,]+"
        return re.split(separator, inside) if plural else [cell]
    items = [item.strip().strip('"“”') for item in re.split(r",(?!\d{3}\b)", inside)]
    if plural:
        return items
    return [*items, cell] if "," in cell else [cell]


def _unquoted(item: str) -> str:
    if item[0] in "\"'":
        return json.loads(item) if item[0] == '"' else ast.literal_eval(item)
    return item[1:-1] if item[0] in "“„‘" else item


def _restored(cell: Any, shape: re.Pattern[str]) -> Any:
    """The structure that a cell was printed from, if it has this shape; else the cell."""
    if not (isinstance(cell, str) and shape.match(cell)):
        return cell
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(cell.strip())
    raise UserError(f"{cell:.60} is a printed structure that cannot be read; save it as JSONL")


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
    tasks: dict[int, Task] = {}  # by row number
    dropped = []
    blank = []  # the places of rows that should have an answer
    seen: set[tuple[str, str]] = set()
    bad_id = ""  # the first
    table = _table(path, columns, ["question", "answers", "dataset"], rows)
    for number, (where, fields) in enumerate(_questions(table)):
        with located(where):
            if _flag(fields.row, "is_impossible") == "true" or _flag(fields.row, "answerable") == "false":
                dropped.append(fields.take_id(number))
                continue
            task = _task(fields, number, dataset, indexed)
        if not task.answers:
            dropped.append(task.id)
            blank.append(where)
            continue
        tasks[number] = task
        key = task.dataset, task.id
        if not task.id or key in seen:
            bad_id = bad_id or f"{where} has an empty or repeated id"
        seen.add(key)

    # Over a tenth of the rows is probably the wrong column, or a blind test set.
    if len(blank) > max(1, len(tasks) / 9):
        raise UserError(f"{blank[0]} has no answer, like {len(blank) - 1} more rows; fill or remove them")
    if not tasks:
        raise UserError(f"{path} has no question with an answer; check the path")
    if dropped:
        warn(f"{path}: left out {len(dropped)} questions that are unanswerable or have a blank answer")
    if left_out is not None:
        left_out += dropped
    if bad_id and own_ids:
        raise UserError(f"{bad_id}, and predictions are matched by id; give each row its own")
    if bad_id:
        warn(f"{bad_id}, so the rows are numbered instead, from 0")
        return [replace(task, id=str(number)) for number, task in tasks.items()]
    if len({id for _, id in seen}) < len(seen):  # merged sets may each start at test_0
        return [replace(task, id=f"{task.dataset}/{task.id}") for task in tasks.values()]
    return list(tasks.values())


def _flag(row: Row, column: str) -> str:
    return str(row.get(column)).strip().lower()


def _questions(table: Table) -> Table:
    """One row a question. SQuAD nests them in paragraphs, and those in articles."""
    for where, fields in table:
        match fields.row:
            case {"paragraphs": [{"qas": _}, *_] as paragraphs}:
                for number, paragraph in enumerate(paragraphs, 1):
                    place = f"{where}, paragraph {number}"
                    try:
                        shared = {"title": fields.row.get("title"), "context": paragraph.get("context")}
                        for question in paragraph["qas"]:
                            yield place, _Fields(question | shared, fields.names)
                    except (AttributeError, KeyError, TypeError):
                        raise UserError(f"{place} has no list of questions under qas; add one") from None
            case _:
                yield where, fields


def _task(fields: _Fields, number: int, dataset: str, indexed: bool) -> Task:
    row = fields.row
    if isinstance(row.get("prompt"), list):  # another trainer's chat is dropped: a harness writes its own
        asked = [turn.get("content") for turn in row.pop("prompt") if _lookup(turn, "role") == "user"]
        if asked and fields.get("question") is None:
            row["question"] = asked[-1]
    fields.require("question")
    question = fields.text("question", take=True)

    ids, titles = _evidence(fields)  # first, since KILT keeps it with its answers
    if "masks" in row and not fields.column("answers"):  # a cloze task: see Task.answer_parts
        row["masks"] = _texts(row["masks"])
        answers = ["; ".join(row["masks"])]
    else:
        answers = _answers(fields)
    answers += _texts(row.pop("answer_aliases", None))
    answers = list(dict.fromkeys(filter(None, answers)))
    if answers and not question:
        raise UserError("the question is blank; fill it or remove the row")

    if paragraphs := _paragraphs(fields):
        fields.get("paragraphs", take=True)
        pages = list(map(page_key, titles))
        gold = [passage for passage, marked in paragraphs if marked]
        if not gold:
            for page in pages:
                gold += [passage for passage, _ in paragraphs if page_key(passage.title) == page]
        carried = [passage.title for passage in gold if passage.title]
        # Ids come before titles when evidence is matched, so they must cover every page.
        lacking = carried and set(pages).difference(map(page_key, carried))
        if indexed and not ids and not lacking:
            ids = list(dict.fromkeys(passage.id for passage in gold))
        titles = titles or carried

    id = fields.take_id(number)
    dataset = fields.text("dataset", take=True) or dataset
    extra = json.loads(json.dumps(row, default=str), parse_constant=lambda _: None)  # dates, NaN
    return Task(id, question, answers, dataset, ids, titles, extra)


def _answers(fields: _Fields) -> list[str]:
    """As a person would say them: a boolean is yes or no, and a choice's place or letter is its text."""
    plural = fields.require("answers").endswith("s")
    given = _restored(fields.get("answers", take=True), _PRINTED_ANSWERS)
    first = given[0] if given and isinstance(given, list) else given  # for its type
    choices = _choices(fields)
    answers = []
    for text in _texts(given, plural):
        # Among the choices "1", "2" and "3", the text "2" is a choice but the number 2 is a place.
        written = text if isinstance(first, str) else first
        is_code = written not in choices.values()
        if isinstance(first, bool | Cell) and text.lower() in _YES_OR_NO:
            answers.append(_YES_OR_NO[text.lower()])
        elif is_code and text in choices:
            answers.append(_text(choices[text]))
            if not text.isalpha():  # a letter is an answer too, but a place is not
                continue
        elif is_code and "0" in choices and text.isdecimal() and str(int(text[:9]) - 1) in choices:
            raise UserError(f"the answer {text} is past the last choice; count the choices from 0")
        answers.append(text)
        if isinstance(first, Cell) and re.fullmatch(r"-?\d+\.0", text):  # an export's 1990.0
            answers.append(text.removesuffix(".0"))
    return answers


def _choices(fields: _Fields) -> dict[str, Any]:
    """A multiple-choice question's options, by their labels, or else by both place and letter."""
    value = fields.row.get("choices") or fields.row.get("options")
    if isinstance(value, str):
        value = _texts(Cell(value))
    match value:
        case {"label": [*labels], "text": [*texts]}:  # ARC and CommonsenseQA on the hub
            return dict(zip(map(str, labels), texts))
        case [{"label": _, "text": _}, *_]:
            return {str(_lookup(option, "label")): _lookup(option, "text") for option in value}
        case dict():
            return value
        case [_, _, *_]:
            by_place = {str(place): text for place, text in enumerate(value)}
            return by_place | dict(zip(ascii_uppercase, value))
    return {}


def _evidence(fields: _Fields) -> tuple[list[str], list[str]]:
    """Supporting ids and titles. Either column may list whole documents, which have one or the other."""
    found: dict[str, list[str]] = {"id": [], "title": []}
    for kind, other in ("id", "title"), ("title", "id"):
        value = fields.get(f"supporting_{kind}s", take=True)
        if isinstance(value, str):
            value = _restored(Cell(value), _PRINTED_FACTS)
        if kind == "title" and isinstance(outputs := fields.row.get("output"), list):
            for output in outputs:  # KILT lists sets of pages, any one of which is enough
                value = value or _lookup(output, "provenance")
        match value:
            case {"title": titles}:  # HotpotQA on the hub
                value = titles
            case [[_, _], *_]:  # HotpotQA and 2Wiki: a title and a sentence number
                value = [fact[:1] if isinstance(fact, list) else fact for fact in value]
            case [dict(), *_] if all(isinstance(item, dict) for item in value):
                documents = [_Fields(item, fields.names) for item in value]
                if not documents[0].column(kind):
                    kind = other
                value = [document.text(kind) for document in documents if document.require(kind)]
            case _:
                found[kind] += _texts(value)
                continue
        found[kind] += dict.fromkeys(_texts(value))
    return found["id"], found["title"]


def _paragraphs(fields: _Fields) -> list[tuple[Passage, bool]] | None:
    """A row's paragraphs, each with whether it is marked as evidence. None if the shape is unknown."""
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
        match item:
            case [title, body]:
                pass
            case {"paragraph_text": body} | {"text": body} | {"context": body}:
                title = item.get("title", article)
            case str(body):
                title = article
            case _:
                return None
        title = _text(title)
        sentences = body if isinstance(body, list) else [body]
        if text := " ".join(filter(None, map(_text, sentences))):
            # Named by content, so that every file that holds a paragraph agrees on its id.
            passage = Passage(digest(title, text), title, text)
            found.append((passage, _lookup(item, "is_supporting") is True))
    return found


def published_steps(task: Task) -> list[tuple[str, str]]:
    """MuSiQue's or 2Wiki's steps as (question, answer), where #1 stands for the first step's answer."""
    row = (task.extra.get("metadata") or {}) | task.extra  # FlashRAG keeps them in metadata
    steps = [(step["question"], step["answer"]) for step in row.get("question_decomposition") or []]
    for subject, relation, answer in row.get("evidences") or []:
        earlier = [known for _, known in steps]
        if subject in earlier:
            subject = f"#{earlier.index(subject) + 1}"
        steps.append((f"{subject} >> {relation}", answer))
    return [(re.sub(r"(.+?) *>> *(.+)", r"What is the \2 of \1?", step), answer) for step, answer in steps]


# Passages

_MARKDOWN = (".md", ".markdown", ".mdx")
_PROSE = (*_MARKDOWN, ".rst", ".txt")
_HTML_MARKUP = re.compile(r"<!--.*?(?:-->|\Z)|<[^<>]*>", re.DOTALL)
# Fenced code is matched too, so that a # in it, which is a comment, is no heading.
_HEADING = re.compile(r"^(```|~~~)(?s:.*?)(?:^\1|\Z)|^ {0,3}#{1,6}[ \t]+(?P<heading>[^\r\n]*)", re.MULTILINE)


def read_passages(
    paths: str | list[str], columns: Columns = None, chunk_words: int = 100, markdown: str = "parsed"
) -> Iterator[Passage]:
    """The passages of corpus files, folders of text, and question files that carry their paragraphs.

    A corpus file gives one passage a row, in order, because a ready-made index knows only row numbers.
    """
    if not paths:
        raise UserError("there are no passages to read; set data.corpus")
    numbers = count()
    seen: set[str] = set()
    for path in [paths] if isinstance(paths, str) else paths:
        if is_prose(local := files.resolve(path), columns):
            yield from _prose_passages(local, chunk_words, markdown)
        elif carries_paragraphs(path, columns):
            for passage in _carried_passages(path, columns):
                if passage.id not in seen:
                    seen.add(passage.id)
                    yield passage
        else:
            for where, fields in _table(path, columns, ["title", "text"]):
                with located(where):
                    passage = _passage(fields, next(numbers))
                if not passage.text:
                    warn_once(f"{path} has passages with no text")
                yield passage


def carries_paragraphs(path: str, columns: Columns = None) -> bool:
    """Whether this is a question file that can supply its own corpus."""
    for where, fields in _questions(_table(path, columns)):
        if not fields.column("question"):
            break
        with located(where):
            if _paragraphs(fields):
                return True
    return False


def _carried_passages(path: str, columns: Columns) -> Iterator[Passage]:
    for where, fields in _table(path, columns):
        with located(where):
            paragraphs = _paragraphs(fields)
        is_passage = not paragraphs and not fields.column("question") and fields.get("text")
        if paragraphs is None or is_passage:
            raise UserError(f"{where} is unlike the other rows; list each kind of file in data.corpus")
        for passage, _ in paragraphs:
            yield passage


def _passage(fields: _Fields, number: int) -> Passage:
    column = fields.require("text")
    title = fields.text("title")
    text = fields.get("text")
    if isinstance(text, list):  # KILT: a line a paragraph, the first of them the title
        lines = [line for line in map(_text, text) if line != title]
        text = " ".join(re.sub(r"^(Section|BULLET)::::", "", line) for line in lines)
    if column == "contents" and isinstance(text, str):
        heading, body = split_contents(text)
        if title in ("", heading):
            title, text = _text(heading), body
    id = fields.take_id(number) or f"row-{number}"
    return Passage(id, title, _text(text))


def split_contents(contents: str) -> tuple[str, str]:
    """Search-R1's `contents` is a title, often in CSV quotes, then a line break, then the text."""
    title, newline, text = contents.partition("\n")
    if not newline:
        return "", contents
    title = title.strip()
    if quoted := re.fullmatch(r'"(.*)"', title):
        title = quoted[1].replace('""', '"')
    return title, text


def is_prose(local: Path, columns: Columns = None) -> bool:
    if local.is_file() and local.suffix.lower() == ".txt":
        with suppress(UserError):  # Excel saves tables as .txt
            _, fields = next(_table(str(local), columns))
            return len(fields.row) < 2 or not fields.column("text")
    found = list_files(local)
    # A README may describe a folder of tables.
    if any(stem(file.name) != file.name and file.suffix.lower() != ".txt" for file in found):
        found = [file for file in found if file.stem.upper() != "README"]
    return any(file.suffix.lower() in _PROSE for file in found)


def _prose_passages(local: Path, chunk_words: int, markdown: str) -> Iterator[Passage]:
    empty = True
    for file in list_files(local):
        suffix = file.suffix.lower()
        text = files.read_document(file).strip() if suffix in _PROSE else ""
        if not text:
            warn(f"skipped {file}, which is empty, or not text or Markdown")
            continue
        text = re.sub(r"\r\n?", "\n", unicodedata.normalize("NFC", text))
        title = file.stem
        if opening := re.match(r"(?s:---\s.*?\n---\s++)?# +(?P<heading>.+)", text):  # or after front matter
            title = _unmarked(opening)
        name = _text(file.relative_to(local.parent).as_posix())
        if suffix in _MARKDOWN and markdown == "parsed":
            heading, text = _parse_markdown(text)
            title = heading or file.stem
        elif suffix in _MARKDOWN:
            text = _HEADING.sub(_unmarked, text)
        for number, chunk in enumerate(_chunks(text, chunk_words)):
            empty = False
            yield Passage(f"{name}#{number}", _text(title), chunk)
    if empty:
        raise UserError(f"{local} holds no text that can be read; check the path")


def _parse_markdown(source: str) -> tuple[str, str]:
    """Its opening heading, if any, and the words that a reader sees: each block or table row a sentence."""
    parser = MarkdownIt("js-default", {"html": True})
    if re.match(r"---\s+[\w-]+:", source):  # or those dashes are only a rule
        parser.use(front_matter_plugin)
    tree = SyntaxTreeNode(parser.parse(source))

    def words(node: SyntaxTreeNode) -> str:
        if node.type.startswith("html"):
            return html.unescape(_HTML_MARKUP.sub(" " if node.block else "", node.content))
        if not node.children:
            return " " if node.type.endswith("break") else node.content
        return (" | " if node.type == "tr" else "").join(map(words, node.children))

    kinds = ("heading", "paragraph", "tr", "fence", "code_block", "html_block")
    blocks = [node for node in tree.walk() if node.type in kinds and words(node).strip()]
    sentences = []
    for block in blocks:
        text = words(block).strip()
        is_code = block.type in ("fence", "code_block")
        sentences.append(f"{text}." if text[-1] not in ".!?:" and not is_code else text)
    title = words(blocks[0]) if blocks and blocks[0].tag == "h1" else ""
    return title, "\n\n".join(sentences)


def _unmarked(match: re.Match[str]) -> str:
    """A heading stands as a sentence of its own, and `## C# ##` is `C#`. Fenced code stays as it is."""
    if match["heading"] is None:
        return match[0]
    words = re.sub(r"(^| )#+$", "", match["heading"].strip())
    return f"\n{words}\n"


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
