"""An index folder: built once under a lock, saved with what it was built from, its passages on disk.

nanocapo-index.json     the manifest, written last: the recipe, and the corpus's hash and file stamps
nanocapo-index.lock     held while building; it also marks the folder as ours
nanocapo-data-HASH/     passages.jsonl, offsets.npy and the retriever's own files
"""

import hashlib
import json
import mmap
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
        with user_error(DAMAGED.format(folder)), (folder / "passages.jsonl").open("rb") as file:
            self._offsets = np.load(folder / "offsets.npy", mmap_mode="r")
            self._bytes = mmap.mmap(file.fileno(), int(self._offsets[-1]), access=mmap.ACCESS_READ)

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def passage(self, row: int, score: float = 0.0) -> Passage:
        start, end = self._offsets[row : row + 2]
        passage_id, title, text = json.loads(self._bytes[start:end])
        return Passage(passage_id, title, text, score)

    def best(self, rows: np.ndarray, scores: np.ndarray, k: int) -> list[Passage]:
        """The `k` of these rows with the highest scores. A tie goes to the earlier row."""
        if len(rows) > k:
            contenders = scores >= np.partition(scores, -k)[-k]
            rows, scores = rows[contenders], scores[contenders]
        return [self.passage(rows[i], float(scores[i])) for i in np.lexsort((rows, -scores))[:k]]


def open_index(
    data: Data, recipe: dict[str, Any], build: Callable[[Index], None], place: str | None
) -> Index:
    """The index of `data.corpus`. Unless one of this recipe is saved, `build` adds its files to a new one.

    A stale index in the cache is rebuilt. One at a `place` that the user chose is refused instead,
    since a slip in one setting must not destroy hours of encoding.
    """
    if not data.corpus:
        raise UserError("there is no corpus to search; set data.corpus, or retriever.kind=remote")
    names = [data.corpus] if isinstance(data.corpus, str) else data.corpus
    given = [resolve(name) for name in names]
    paths = [path.resolve() for path in given]
    # A text file's passages are named by its path as given, so a link to it needs an index of its own.
    links = [path.name for path in given if path.name != path.resolve().name and is_prose(path)]
    key = digest(paths, data.columns, data.chunk_words, recipe, *links)
    root = Path(place).expanduser() if place else cache_folder() / "indexes" / key

    entries = {entry.name for entry in root.glob("*")}
    if root.is_file():
        raise UserError(f"{root} is a file; name a folder, or set kind to dense for a ready-made faiss file")
    if entries and not entries & {_MANIFEST, _LOCK}:
        raise UserError(f"{root} holds files that are not a nanocapo index; name a new or empty folder")
    if any(root.resolve().is_relative_to(path) for path in paths):
        raise UserError(f"the index {root} would be read as part of the corpus; keep it outside that folder")

    files = [filter(Path.is_file, path.rglob("*")) if path.is_dir() else [path] for path in paths]
    stamp = digest([file_stamps(group) for group in files], data.columns, data.chunk_words)
    if not _is_current(root, recipe, stamp):  # asked before locking, so that a read-only folder opens
        with FileLock(root / _LOCK):
            if not _is_current(root, recipe, stamp):  # another rank may have built it while this one waited
                passages = read_passages(names, data.columns, data.chunk_words)
                corpus_hash = _refresh(root, passages, build, replace=not place)
                write_json(root / _MANIFEST, {"recipe": recipe, "corpus": corpus_hash, "stamp": stamp})
    return Index(root / f"{_DATA}{manifest(root)['corpus']}")


def manifest(root: Path) -> dict[str, Any]:
    return read_json(root / _MANIFEST) if (root / _MANIFEST).exists() else {}


def _is_current(root: Path, recipe: dict[str, Any], stamp: str) -> bool:
    if not (saved := manifest(root)):
        return False
    for key, value in recipe.items():
        if (built := saved["recipe"].get(key)) != value:
            cause = f"the index in {root} was built with {key} {built!r}, not {value!r}"
            raise UserError(f"{cause}; restore that setting, delete the index or name another folder")
    return saved["stamp"] == stamp and (root / f"{_DATA}{saved['corpus']}").is_dir()


def _refresh(root: Path, passages: Iterator[Passage], build: Callable[[Index], None], replace: bool) -> str:
    """Read the corpus, index it unless only its files' stamps have changed, and return its hash."""
    saved_hash = manifest(root).get("corpus")
    partial = root / f"{_DATA}partial"
    shutil.rmtree(partial, ignore_errors=True)  # left by a build that was killed
    partial.mkdir()
    try:
        corpus_hash = _write_passages(passages, partial)
        folder = root / f"{_DATA}{corpus_hash}"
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
        warn(
            f"{repeats} passages repeat an earlier one's id, and count as that one in recall and when it is "
            "skipped; set data.columns.id, or give folders of text different names"
        )
    np.save(folder / "offsets.npy", offsets)
    return content.hexdigest()[:16]


@contextmanager
def user_error(message: str) -> Iterator[None]:
    """Turn the many ways in which numpy, bm25s and faiss reject a file or a setting into one line."""
    try:
        yield
    except (ValueError, EOFError, RuntimeError, FileNotFoundError) as error:
        cause = re.split(r"\.(?:cpp|cu|h):\d+: |\n", str(error).strip())[
            -1
        ]  # faiss puts its C++ source first
        raise UserError(f"{message} ({cause})") from None
