"""Versioned JSON on disk, written whole or not at all, and the hashes that name things.

Every record carries the version of its own format. A new field with a default needs no new one.
A format that changes in another way passes its own `version`, and upgrades what it reads.
"""

import contextlib
import hashlib
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from nanocapo.errors import UserError

HOME = Path(__file__).resolve().parent  # the package, with the scripts, configs/ and examples/ in it
Record = dict[str, Any]


def cache_folder() -> Path:
    """Where things that can be rebuilt are kept: indexes, the toy world, the tiny model."""
    default = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "nanocapo"
    return Path(os.environ.get("NANOCAPO_CACHE", default))


def digest(*parts: Any) -> str:
    """A short hash of JSON-like values that is the same in every process."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:16]


def seed_of(*parts: Any) -> int:
    return int(digest(*parts), 16) >> 1


def file_hash(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def file_stamps(paths: Iterable[Path]) -> list[tuple[str, int, int, int]]:
    """What changes when these files, or any under these folders, are edited. It costs no reading."""
    files = [file for path in paths for file in (path, *path.rglob("*")) if file.is_file() or file.is_fifo()]
    stats = {str(file): file.stat() for file in sorted(files)}
    return [(name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats.items()]


def well_formed(text: str) -> str:
    """With U+FFFD for each half of a surrogate pair. JSON allows one, but UTF-8 and tokenizers do not."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def lock_folder(folder: Path) -> Any:
    """One command at a time writes to a folder. Use the result in a `with`. A kill drops the lock too."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        return FileLock(folder / ".lock", timeout=0).acquire()
    except Timeout:
        raise UserError(f"another run is writing to {folder}; wait for it, or choose another out") from None


def write_text(path: Path, text: str) -> None:
    """A kill or a full disk leaves the old file or the new one, never part of either."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("w", encoding="utf-8", errors="backslashreplace") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """A folder to fill, which takes the name `folder` only once it is complete."""
    partial = folder.with_name(f".{folder.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        yield partial
        remove(folder)
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def remove(folder: Path) -> None:
    """Renamed first, so that a kill never leaves half a folder under its own name."""
    doomed = folder.with_name(f".{folder.name}.removed")
    shutil.rmtree(doomed, ignore_errors=True)
    if folder.exists():
        shutil.rmtree(folder.rename(doomed))


def write_json(path: Path, record: Record, indent: int | None = 2, version: int = 1) -> None:
    write_text(path, json.dumps({"version": version, **record}, indent=indent, ensure_ascii=False) + "\n")


def write_rows(path: Path, rows: Iterable[Record], version: int = 1) -> None:
    write_text(path, _lines(rows, version))


def append_rows(path: Path, rows: Iterable[Record], version: int = 1) -> None:
    """Add to a log. A last line that a kill cut short is dropped first, so that rows never merge."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a+b") as file:
        file.seek(max(file.tell() - 1, 0))
        if file.read(1) not in (b"", b"\n"):
            file.truncate(path.read_bytes().rfind(b"\n") + 1)
        file.write(_lines(rows, version).encode(errors="backslashreplace"))


def read_json(path: Path, version: int = 1) -> Record:
    return parse_record(path.read_bytes(), path, version)


def read_rows(path: Path, version: int = 1, whole: bool = False) -> list[Record]:
    """None if it does not exist yet. Half a row at the end is dropped, unless the file must be `whole`."""
    *lines, unfinished = path.read_bytes().split(b"\n") if path.exists() else [b""]
    if whole and unfinished.strip():
        lines.append(unfinished)
    return [parse_record(line, f"{path}:{number}", version) for number, line in enumerate(lines, 1)]


def _lines(rows: Iterable[Record], version: int) -> str:
    return "".join(json.dumps({"version": version, **row}, ensure_ascii=False) + "\n" for row in rows)


def parse_record(data: bytes, where: object, version: int = 1) -> Record:
    try:
        record = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{where} is damaged ({error}); restore or delete it") from None
    if not isinstance(record, dict) or "version" not in record:
        raise UserError(f"{where} has no format version, so nanocapo did not write it; check the path")
    check_version(record.pop("version"), version, where)
    return record


def check_version(found: Any, latest: int, where: object) -> None:
    if found not in range(1, latest + 1):
        raise UserError(f"{where} has format version {found}, not {latest}; upgrade nanocapo")
