"""An index folder: built once under a lock, saved with what it was built from, its passages on disk.

nanocapo-index.json     the manifest, written last: the recipe, and the corpus's hash and file stamps
nanocapo-index.lock     held while building; it also marks the folder as ours
nanocapo-data-HASH/     passages.jsonl, offsets.npy and the retriever's own files
"""

import hashlib
import json
import re
import shutil
from array import array
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from tqdm import tqdm

from nanocapo.config import Data
from nanocapo.data.files import resolve
from nanocapo.data.layouts import is_prose, read_passages
from nanocapo.errors import UserError, warn
from nanocapo.records import Passage
from nanocapo.storage import cache_folder, digest, file_stamps, read_json, write_json

_MANIFEST = "nanocapo-index.json"
_LOCK = "nanocapo-index.lock"
_DATA = "nanocapo-data-"
DAMAGED = "{} is damaged or is not an index; check the path, or delete it and build or fetch it again"


class Index:
    """A corpus by row number, and the folder with a retriever's files. Text is read only when asked for."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.corpus_hash = folder.name.removeprefix(_DATA)  # of the passages, not of their files
        with user_error(DAMAGED.format(folder)):
            self._offsets = np.load(folder / "offsets.npy", mmap_mode="r")
            self._bytes = np.memmap(folder / "passages.jsonl", mode="r", shape=self._offsets[-1])

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def passage(self, row: int, score: float = 0.0) -> Passage:
        start, end = self._offsets[row : row + 2]
        passage_id, title, text = json.loads(self._bytes[start:end].tobytes())
        return Passage(passage_id, title, text, score)

    def best(self, rows: np.ndarray, scores: np.ndarray, k: int) -> list[Passage]:
        """The `k` of these rows with the highest scores. A tie goes to the earlier row."""
        if len(rows) > k:
            contenders = scores >= np.partition(scores, -k)[-k]
            rows = rows[contenders]
            scores = scores[contenders]
        order = np.lexsort((rows, -scores))[:k]
        return [self.passage(rows[i], float(scores[i])) for i in order]


def open_index(
    data: Data, recipe: dict[str, Any], build: Callable[[Index], None], place: str | None
) -> Index:
    """The index of `data.corpus`. Unless one of this recipe is saved, `build` adds its files to a new one.

    A stale index in the cache is rebuilt. One at a `place` that the user chose is refused instead,
    since a slip in one setting must not destroy hours of encoding.
    """
    if not data.corpus:
        raise UserError("there is no corpus to search; set data.corpus (--corpus), or use a remote retriever")
    names = [data.corpus] if isinstance(data.corpus, str) else data.corpus
    # A link keeps its own name, since a text file's passages are named by its path as given.
    paths = [path.parent.resolve() / path.name for path in map(resolve, names)]
    has_prose = any(is_prose(path, data.columns) for path in paths)
    parsed = ["parsed"] if has_prose and data.markdown == "parsed" else []
    root = cache_folder() / "indexes" / digest(paths, data.columns, data.chunk_words, recipe, *parsed)
    if place:
        root = Path(place).expanduser()
    entries = {entry.name for entry in root.glob("*")}
    if root.is_file() or (entries and not entries & {_MANIFEST, _LOCK}):
        raise UserError(f"{root} is no index folder; name a new folder, or set kind=dense for a faiss file")

    if any(root.resolve().is_relative_to(path.resolve()) for path in paths):
        raise UserError(f"the index {root} would be read as part of the corpus; keep it outside")
    stamp = digest([file_stamps([path]) for path in paths], data.columns, data.chunk_words)
    saved = manifest(root)
    markdown = saved.get("markdown", "verbatim") if place and saved else data.markdown
    if has_prose and markdown != data.markdown:
        warn(f"{root} keeps the passages that it was built with; for their ids, set data.markdown={markdown}")
    if not _is_current(root, recipe, stamp):  # asked before locking, so that a read-only folder opens
        with FileLock(root / _LOCK):
            if not _is_current(root, recipe, stamp):  # another rank may have built it while this one waited
                passages = read_passages(names, data.columns, data.chunk_words, markdown)
                corpus_hash = _refresh(root, passages, build, replace=not place)
                record = {"recipe": recipe, "corpus": corpus_hash, "stamp": stamp, "markdown": markdown}
                write_json(root / _MANIFEST, record)
    return Index(root / (_DATA + manifest(root)["corpus"]))


def manifest(root: Path) -> dict[str, Any]:
    file = root / _MANIFEST
    return read_json(file) if file.exists() else {}


def _is_current(root: Path, recipe: dict[str, Any], stamp: str) -> bool:
    saved = manifest(root)
    if not saved:
        return False
    for key, value in recipe.items():
        built = saved["recipe"].get(key)
        if built != value:
            raise UserError(f"{root} was built with {key} {built!r}, not {value!r}; name another index")
    folder = root / (_DATA + saved["corpus"])
    return saved["stamp"] == stamp and folder.is_dir()


def _refresh(root: Path, passages: Iterator[Passage], build: Callable[[Index], None], replace: bool) -> str:
    """Read the corpus, index it unless only its files' stamps have changed, and return its hash."""
    saved_hash = manifest(root).get("corpus")
    partial = root / f"{_DATA}partial"
    shutil.rmtree(partial, ignore_errors=True)  # left by a build that was killed
    partial.mkdir()
    try:
        corpus_hash = _write_passages(passages, partial)
        folder = root / (_DATA + corpus_hash)
        if saved_hash not in (None, corpus_hash) and not replace:
            raise UserError(f"the index in {root} is of another corpus; delete it or name another folder")
        if saved_hash != corpus_hash or not folder.is_dir():
            build(Index(partial))
            (root / _MANIFEST).unlink(missing_ok=True)
            for stale in set(root.glob(f"{_DATA}*")) - {partial}:
                shutil.rmtree(stale)
            partial.rename(folder)
        return corpus_hash
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _write_passages(passages: Iterator[Passage], folder: Path) -> str:
    offsets = array("q", [0])
    content = hashlib.sha256()
    id_hashes = array("q")  # far smaller than a set of Wikipedia's ids
    with (folder / "passages.jsonl").open("wb") as file:
        for passage in tqdm(passages, "reading the corpus", unit=" passages", delay=2):
            line = json.dumps([passage.id, passage.title, passage.text]).encode() + b"\n"
            content.update(line)
            id_hashes.append(hash(passage.id))
            offsets.append(offsets[-1] + file.write(line))
    if not id_hashes:
        raise UserError("the corpus has no passages; check data.corpus")
    if repeats := len(id_hashes) - len(np.unique(id_hashes)):
        warn(f"{repeats} passages repeat an earlier one's id, and count as that one; set data.columns.id")
    np.save(folder / "offsets.npy", offsets)
    return content.hexdigest()[:16]


@contextmanager
def user_error(message: str) -> Iterator[None]:
    """Turn the many ways in which numpy, bm25s and faiss reject a file or a setting into one line."""
    try:
        yield
    except (ValueError, EOFError, RuntimeError, FileNotFoundError) as error:
        cause = re.sub(r".*\.(cpp|cu|h):\d+: |\n", "", str(error))  # faiss puts its C++ source first
        raise UserError(f"{message} ({cause})") from None
