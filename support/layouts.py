"""From rows to tasks and passages."""

from collections.abc import Iterator
from pathlib import Path

from support.files import read_table
from support.records import Passage, Task


def read_tasks(path: str, columns: dict[str, str] | None = None) -> list[Task]:
    return [
        Task(
            str(row.pop("id")),
            row.pop("question"),
            row.pop("golden_answers", None) or ["; ".join(row["masks"])],
            row.pop("dataset", Path(path).stem),
            [str(id) for id in row.pop("supporting_ids", [])],
            row.pop("supporting_titles", []),
            row,
        )
        for _, row in read_table(path)
    ]


def read_passages(
    paths: str | list[str], columns: dict[str, str] | None = None, chunk_words: int = 100
) -> Iterator[Passage]:
    for path in [paths] if isinstance(paths, str) else paths:
        for _, row in read_table(path):
            title, text = (
                split_contents(row["contents"]) if "contents" in row else (row["title"], row["text"])
            )
            yield Passage(str(row["id"]), title, text)


def split_contents(contents: str) -> tuple[str, str]:
    title, newline, text = contents.partition("\n")
    return (title.strip('"'), text) if newline else ("", contents)
