"""Versioned JSON on disk, written whole or not at all."""

import contextlib
import hashlib
import json
import os
import shutil
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from support.errors import UserError
from support.formats import PLAIN, Format

VERSION = 1  # that every format began at; support/formats.py has their present versions


def cache_folder() -> Path:
    """Where things that can be rebuilt are kept: indexes, the toy world, judge verdicts."""
    default = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "nanocapo"
    return Path(os.environ.get("NANOCAPO_CACHE", default))


def digest(*parts: Any) -> str:
    """A short hash of JSON-like values that is the same in every process."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:16]


def _file_hash(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _file_stamps(files: Iterable[Path]) -> list[tuple[str, int, int, int]]:
    """What changes when these files are edited. It costs no reading."""
    stats = {str(file): file.stat() for file in sorted(files)}
    return [(name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats.items()]


def seed_of(*parts: Any) -> int:
    return int(digest(*parts), 16) >> 1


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


def write_json(path: Path, value: dict[str, Any], indent: int | None = 2, format: Format = PLAIN) -> None:
    write_text(path, json.dumps(format.stamp(value), indent=indent, ensure_ascii=False) + "\n")


def write_rows(path: Path, rows: Iterable[dict[str, Any]], format: Format = PLAIN) -> None:
    write_text(path, _lines(rows, format))


def append_rows(path: Path, rows: Iterable[dict[str, Any]], format: Format = PLAIN) -> None:
    """Add to a log. A last line that a kill cut short is dropped first, so that rows never merge."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a+b") as file:
        file.seek(max(file.tell() - 1, 0))
        if file.read(1) not in (b"", b"\n"):
            file.truncate(path.read_bytes().rfind(b"\n") + 1)
        file.write(_lines(rows, format).encode(errors="backslashreplace"))


def read_json(path: Path, format: Format = PLAIN) -> dict[str, Any]:
    return _parse(path.read_bytes(), str(path), format)


def read_rows(path: Path, format: Format = PLAIN) -> list[dict[str, Any]]:
    """The complete rows of one of our own JSONL files; none if it does not exist yet."""
    lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
    return [_parse(line, f"{path}:{number}", format) for number, line in enumerate(lines, 1)]


def last_row(path: Path, format: Format = PLAIN) -> dict[str, Any] | None:
    """The last complete row of a log that may be too large to hold; None if it has none yet."""
    if not path.exists():
        return None
    with path.open("rb") as file:
        if not b'{"version"'.startswith(file.read(10)):
            raise UserError(f"{path} was not written by nanocapo; choose another path")
        file.seek(0)
        lines = deque((line for line in file if line.endswith(b"\n")), maxlen=1)
    return _parse(lines[0], str(path), format) if lines else None


def _lines(rows: Iterable[dict[str, Any]], format: Format) -> str:
    return "".join(json.dumps(format.stamp(row), ensure_ascii=False) + "\n" for row in rows)


def _parse(data: bytes, where: str, format: Format) -> dict[str, Any]:
    try:
        value = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{where} is damaged ({error}); restore or delete it") from None
    if not isinstance(value, dict) or "version" not in value:
        raise UserError(f"{where} has no format version, so nanocapo did not write it; check the path")
    version = value.pop("version")
    return format.upgrade(value, version, where)
