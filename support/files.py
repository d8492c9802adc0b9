"""From a path to rows."""

import gzip
import importlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from support.errors import UserError


def resolve(path: str) -> Path:
    if path.startswith("toy:"):
        return importlib.import_module("support.toy").toy_file(path)
    if not Path(path).exists():
        raise UserError(f"{path} does not exist; check the path")
    return Path(path)


def read_table(path: str) -> Iterator[tuple[str, dict[str, Any]]]:
    file = resolve(path)
    with (gzip.open if file.suffix == ".gz" else open)(file, "rt", encoding="utf-8") as lines:
        for number, line in enumerate(lines, 1):
            if line.strip():
                yield f"{path}:{number}", json.loads(line)
