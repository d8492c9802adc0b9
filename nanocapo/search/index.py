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
from dataclasses import dataclass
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


class Passages:
    """A corpus by row number. Text is read from disk when it is asked for."""

    def __init__(self, folder: Path) -> None:
        self._offsets = np.load(folder / "offsets.npy", mmap_mode="r")
        with (folder / "passages.jsonl").open("rb") as file:
            self._bytes = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        if len(self._bytes) != self._offsets[-1]:
            raise ValueError("passages.jsonl has the wrong length")

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __iter__(self) -> Iterator[Passage]:
        return map(self.get, range(len(self)))

    def get(self, row: int, score: float = 0.0) -> Passage:
        start, end = self._offsets[row : row + 2]
        passage_id, title, text = json.loads(self._bytes[start:end])
        return Passage(passage_id, title, text, score)


@dataclass
class Index:
    folder: Path  # holds what `build` wrote
    passages: Passages
    corpus_hash: str  # of the passages, so it survives moving, compressing or converting their files


Build = Callable[[Passages, Path], None]


def open_index(data: Data, recipe: dict[str, Any], build: Build, location: str | None = None) -> Index:
    """The index of `data.corpus`. `build(passages, folder)` is called unless one of this recipe is saved.

    A stale index in the cache is rebuilt. One at a `location` that the user chose is refused instead,
    since a slip in one setting must not destroy hours of encoding.
    """
    if not data.corpus:
        raise UserError("there is no corpus to search; set data.corpus, or retriever.kind=remote")
    names = [data.corpus] if isinstance(data.corpus, str) else data.corpus
    paths = [resolve(name).resolve() for name in names]
    key = digest(paths, data.columns, data.chunk_words, recipe, *_aliases(names))
    cached = cache_folder() / "indexes" / key
    root = Path(location).expanduser() if location else cached
    _check_location(root, paths)
    stamps = []
    for path in paths:
        files = filter(Path.is_file, path.rglob("*")) if path.is_dir() else [path]
        stamps.append(file_stamps(files))
    stamp = digest(stamps, data.columns, data.chunk_words)

    def current() -> bool:
        manifest = _manifest(root)
        if location and manifest:
            _check_same(root, manifest["recipe"], recipe)
        return manifest.get("stamp") == stamp and (root / f"{_DATA}{manifest['corpus']}").is_dir()

    if not current():  # asked before locking, so that a read-only folder opens
        root.mkdir(parents=True, exist_ok=True)
        with FileLock(root / _LOCK):
            if not current():  # another rank may have built it while this one waited
                passages = read_passages(names, data.columns, data.chunk_words)
                corpus_hash = _refresh(root, passages, build, replace=not location)
                write_json(
                    root / _MANIFEST,
                    {"recipe": recipe, "corpus": corpus_hash, "stamp": stamp},
                )
    corpus_hash = _manifest(root)["corpus"]
    folder = root / f"{_DATA}{corpus_hash}"
    with reading(folder):
        return Index(folder, Passages(folder), corpus_hash)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn the many ways in which numpy, bm25s and faiss reject a damaged file into one line."""
    try:
        yield
    except (ValueError, EOFError, RuntimeError, FileNotFoundError) as error:
        cause = f"{path} is damaged or is not an index ({last_line(error)})"
        raise UserError(f"{cause}; check the path, or delete it and build or fetch it again") from None


def last_line(error: Exception) -> str:
    """Its cause, without the C++ signature and source line that faiss puts first."""
    return re.split(r"\.(?:cpp|cu|h):\d+: |\n", str(error).strip())[-1]


def _aliases(names: list[str]) -> list[str]:
    """A text file's passages are named by its path as given, so a link to it needs an index of its own."""
    paths = map(resolve, names)
    return [path.name for path in paths if path.name != path.resolve().name and is_prose(path)]


def _manifest(root: Path) -> dict[str, Any]:
    return read_json(root / _MANIFEST) if (root / _MANIFEST).exists() else {}


def _check_location(root: Path, corpus: list[Path]) -> None:
    if root.is_file():
        raise UserError(f"{root} is a file; name a folder, or set kind to dense for a ready-made faiss file")
    names = {entry.name for entry in root.glob("*")}
    if names and not names & {_MANIFEST, _LOCK}:
        raise UserError(f"{root} holds files that are not a nanocapo index; name a new or empty folder")
    if any(root.resolve().is_relative_to(path) for path in corpus):
        raise UserError(f"the index {root} would be read as part of the corpus; keep it outside that folder")


def _check_same(root: Path, saved: dict[str, Any], wanted: dict[str, Any]) -> None:
    for key, value in wanted.items():
        if saved.get(key) != value:
            cause = f"the index in {root} was built with {key} {saved.get(key)!r}, not {value!r}"
            raise UserError(f"{cause}; restore that setting, delete the index or name another folder")


def _refresh(root: Path, passages: Iterator[Passage], build: Build, replace: bool) -> str:
    """Read the corpus, index it unless only its files' stamps have changed, and return its hash."""
    saved = _manifest(root).get("corpus")
    partial = root / f"{_DATA}partial"
    shutil.rmtree(partial, ignore_errors=True)  # left by a build that was killed
    partial.mkdir()
    try:
        corpus_hash = _write_passages(passages, partial)
        if corpus_hash == saved and (root / f"{_DATA}{saved}").is_dir():
            return corpus_hash
        if saved and saved != corpus_hash and not replace:
            raise UserError(f"the index in {root} is of another corpus; delete it or name another folder")
        build(Passages(partial), partial)
        (root / _MANIFEST).unlink(missing_ok=True)
        for stale in set(root.glob(f"{_DATA}*")) - {partial}:
            shutil.rmtree(stale)
        partial.rename(root / f"{_DATA}{corpus_hash}")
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
    if len(offsets) == 1:
        raise UserError("the corpus has no passages; check data.corpus")
    if repeats := len(id_hashes) - len(np.unique(id_hashes)):
        warn(
            f"{repeats} passages repeat an earlier one's id, and count as that one in recall and when it is "
            "skipped; set data.columns.id, or give folders of text different names"
        )
    np.save(folder / "offsets.npy", offsets)
    return content.hexdigest()[:16]
