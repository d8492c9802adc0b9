"""launches.json: which code each start of a run used, and how long it took."""

import contextlib
import shutil
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nanocapo import distributed
from nanocapo.storage import HOME, read_json, write_json


@contextlib.contextmanager
def recorded_launch(run: Path) -> Iterator[None]:
    """A launch that is killed outright keeps `seconds: null`, and the total is then unknown too."""
    if not distributed.is_main():
        yield
        return
    file = run / "launches.json"
    launches = read_json(file)["launches"] if file.exists() else []
    launches.append({**_code(), "ranks": distributed.world_size(), "seconds": None})

    def save() -> None:
        seconds = [launch["seconds"] for launch in launches]
        total = None if None in seconds else sum(seconds)
        write_json(file, {"seconds": total, "launches": launches})

    save()
    start = time.perf_counter()
    try:
        yield
    finally:
        launches[-1]["seconds"] = round(time.perf_counter() - start)
        with contextlib.suppress(OSError):  # on a full disk, the error that ended the run matters more
            save()


def _code() -> dict[str, Any]:
    """An installed copy has no commit, even if it lies inside some other project's checkout."""
    if not ((HOME.parent / ".git").exists() and shutil.which("git")):
        return {"commit": None, "changed": None}

    def git(*arguments: str) -> str:
        return subprocess.run(["git", "-C", HOME, *arguments], capture_output=True, text=True).stdout.strip()

    commit = git("rev-parse", "HEAD") or None
    return {"commit": commit, "changed": bool(git("status", "--porcelain")) if commit else None}
