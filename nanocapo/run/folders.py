"""The run folder: starting, resuming and branching a run, its metrics log and its checkpoints."""

import contextlib
import itertools
import shutil
import signal
import threading
import uuid
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from filelock import FileLock, Timeout

from nanocapo import distributed
from nanocapo.config import (
    SAVED_SETTINGS,
    Config,
    Stages,
    dump_stages,
    load_settings,
    load_stages,
    read_settings,
)
from nanocapo.data import Splits
from nanocapo.errors import UserError, warn
from nanocapo.storage import (
    digest,
    read_json,
    read_rows,
    remove,
    replacing,
    write_json,
    write_rows,
    write_text,
)

MAY_CHANGE = (
    "out",
    "device",
    "cuda_graphs",
    "steps",
    "max_void_rate",
    "memory",
    "eval",
    "checkpoints",
    "wandb",
)


@contextlib.contextmanager
def locked(run: Path) -> Iterator[None]:
    """One run at a time writes to a folder. The system drops the lock if the run is killed."""
    run.mkdir(parents=True, exist_ok=True)
    lock = FileLock(run / ".lock", timeout=0)
    try:
        distributed.broadcast_from_main(lambda: bool(lock.acquire()))
    except Timeout:
        raise UserError(f"another run is writing to {run}; wait for it, or choose another out") from None
    try:
        token = distributed.broadcast_from_main(lambda: _mark(run))
        if not all(distributed.all_gather((run / token).exists())):
            raise UserError(
                f"not every rank sees the same {run}; put out on a file system that the nodes share"
            )
        distributed.broadcast_from_main((run / token).unlink)
        yield
    finally:
        lock.release()


def _mark(run: Path) -> str:
    name = f".{uuid.uuid4().hex}"
    (run / name).touch()
    return name


def start(run: Path, stages: Stages) -> Stages:
    if _never_stepped(run):  # it failed early, and may simply be started again
        saved = _saved_stages(run, stages)
        if saved != stages and any(has_trained(run, name) for name in saved):
            _set_aside(run, list(saved), kept=[])  # demonstrations that other settings wrote
            write_json(run / "reused.json", {"stages": []})
    else:
        _require_empty(run)
    write_text(run / "config.yaml", dump_stages(stages))
    return stages


def _never_stepped(run: Path) -> bool:
    config = run / "config.yaml"
    if not config.exists() or not config.read_bytes().startswith(b"version:"):  # a person's own file
        return False
    stored = [*run.glob("*/checkpoints/step-*"), *run.glob("*/model")]
    return not stored and not read_rows(run / "metrics.jsonl")


def _require_empty(run: Path) -> None:
    if _was_stopped_copying(run):
        raise UserError(f"{run} stopped while copying another run's stages; repeat the --from-run command")
    if any(not path.name.startswith(".") for path in run.iterdir()):
        raise UserError(f"{run} is not empty; pass --resume to go on with it, or choose another out")


def resume(run: Path, stages: Stages) -> Stages:
    """Accept a change only where it cannot make what is already trained untrue."""
    if not (run / "config.yaml").exists():
        return start(run, stages)
    saved = _saved_stages(run, stages)
    reused = read_json(run / "reused.json")["stages"] if (run / "reused.json").exists() else []
    stages = stages | {name: saved[name] for name in reused if name in stages}  # as `branch` did
    begun = [name for name in saved if has_trained(run, name)]
    if list(stages)[: len(begun)] != begun:
        raise UserError(f"{run} has trained stages {begun}; keep them first, or choose another out")
    for name in begun:
        old, new = saved[name].model_dump(), stages[name].model_dump()
        if changed := next((key for key in old if old[key] != new[key] and key not in MAY_CHANGE), None):
            raise UserError(
                f"stage {name} was trained with {_difference(changed, old[changed], new[changed])}; "
                f"undo the change, or pass --from-stage {name} to train it again"
            )
        exported = old["steps"] if is_finished(run / name, old["steps"]) else 0  # its checkpoints may be gone
        done = max([exported, *checkpoint_steps(run / name)])
        if old["steps"] != new["steps"] and (name != begun[-1] or new["steps"] < done):
            raise UserError(f"stage {name} is past that number of steps; pass --from-stage {name} to redo it")
    _rename_task_caches(run, saved)
    if begun and stages[begun[-1]].steps != saved[begun[-1]].steps:
        _prepare_other_steps(run, saved, begun[-1])
    write_text(run / "config.yaml", dump_stages(stages))
    return stages


def _prepare_other_steps(run: Path, saved: Stages, name: str) -> None:
    """Say how the stage will differ from one that simply goes on."""
    if (run / name / "model").exists() and not checkpoint_steps(run / name):
        aside = _set_aside(run, list(saved), kept=list(saved)[: list(saved).index(name)])
        warn(
            f"stage {name} has no checkpoint left, so it starts again from step 0; the old one is in {aside}"
        )
        return
    remove(run / name / "eval")  # or reports would give the old model's scores as those of the new steps
    if saved[name].kind == "sft":
        warn(
            f"stage {name} keeps the demonstrations that it wrote for {saved[name].steps} steps; "
            f"for new ones, pass --from-stage {name}"
        )


def task_cache(folder: Path, config: Config) -> Path:
    """Where a stage's task source keeps its work. Defaults are left out, so a new setting keeps the name."""
    settings = config.model_dump(exclude=set(MAY_CHANGE), exclude_defaults=True)
    return folder / f"cache-{digest(settings)[:8]}"


def _rename_task_caches(run: Path, saved: Stages) -> None:
    """The first release named a cache by all of the settings that config.yaml spells out."""
    for name, spelled in read_settings(run / "config.yaml")["stages"].items():
        settings = {key: value for key, value in spelled.items() if key not in MAY_CHANGE}
        old = run / name / f"cache-{digest(settings)[:8]}"
        new = task_cache(run / name, saved[name])
        if old.exists() and not new.exists():
            old.rename(new)


def _saved_stages(run: Path, now: Stages) -> Stages:
    """As a run recorded them, but for the settings that belong to the whole of the present run."""
    whole = next(iter(now.values())).model_dump(include={"out", "device"})
    return {name: saved.model_copy(update=whole) for name, saved in load_stages(run / "config.yaml").items()}


def _difference(key: str, old: Any, new: Any) -> str:
    if isinstance(old, dict) and isinstance(new, dict):
        inner = next(k for k in old | new if old.get(k, ...) != new.get(k, ...))
        return _difference(f"{key}.{inner}", old.get(inner), new.get(inner))
    return f"{key}={old}, not {new}"


def branch(run: Path, stages: Stages, first: str, source: Path) -> Stages:
    """Reuse the stages of `source` that come before `first`. What `run` held from there on is set aside."""
    if first not in stages:
        raise UserError(f"there is no stage {first}; choose from {', '.join(stages)}")
    reused = list(stages)[: list(stages).index(first)]
    for name in reused:
        if not (source / name / "model" / SAVED_SETTINGS).exists():
            raise UserError(f"{source} has no finished stage {name}; train it, or name a run with --from-run")
    saved = _saved_stages(source, stages) if (source / "config.yaml").exists() else {}
    stages = stages | {name: saved[name] for name in reused}  # record how they really were trained
    rows = [row for row in read_rows(source / "metrics.jsonl") if row["stage"] in reused]

    if source.resolve() == run.resolve() and saved:
        _set_aside(run, list(saved), reused)
        write_json(run / "reused.json", {"stages": reused})
    else:
        _copy_stages(source, run, reused)
    write_rows(run / "metrics.jsonl", rows)
    write_text(run / "config.yaml", dump_stages(stages))  # last: a new folder is not a run until it has this
    return stages


def _set_aside(run: Path, names: list[str], kept: list[str]) -> Path:
    """Later stages move first, so that a kill at any point leaves a run that can go on."""
    aside = next(path for n in itertools.count(1) if not (path := run / f"replaced.{n}").exists())
    aside.mkdir()
    for name in ("config.yaml", "metrics.jsonl", "report.html"):
        if (run / name).exists():
            shutil.copy(run / name, aside)
    for name in reversed(names):
        if name in kept:  # a frozen role of what is set aside may be served by it
            (aside / name).symlink_to(Path("..", name))
        elif (run / name).exists():
            _move_stage(run, name, aside)
    return aside


def _move_stage(run: Path, name: str, aside: Path) -> None:
    """What was set aside earlier must not come to link to the stage that takes this one's place."""
    for link in run.glob(f"replaced.*/{name}"):
        if link.is_symlink() and link.readlink() == Path("..", name):
            link.unlink()
            link.symlink_to(Path("..", aside.name, name))
    (run / name).rename(aside / name)


def _copy_stages(source: Path, run: Path, reused: list[str]) -> None:
    if _was_stopped_copying(run):
        for name in read_json(run / "reused.json")["stages"]:
            remove(run / name)
    else:
        _require_empty(run)
    write_json(run / "reused.json", {"stages": reused})
    for name in reused:
        with replacing(run / name) as copy:
            shutil.copytree(
                source / name, copy, ignore=shutil.ignore_patterns("checkpoints"), dirs_exist_ok=True
            )


def _was_stopped_copying(run: Path) -> bool:
    return (run / "reused.json").exists() and not (run / "config.yaml").exists()


def has_trained(run: Path, name: str) -> bool:
    """False for a stage that failed before it stored anything: its settings may still be fixed."""
    return any((run / name).glob("episodes/*.jsonl")) or bool(checkpoint_steps(run / name))


def is_finished(folder: Path, steps: int) -> bool:
    return (folder / "model" / SAVED_SETTINGS).exists() and load_settings(folder / "model").steps == steps


def rewind(folder: Path, step: int) -> None:
    """Forget what a stage logged after `step`: it is about to be done again."""
    log = folder.parent / "metrics.jsonl"
    rows = read_rows(log)
    kept = [row for row in rows if row["stage"] != folder.name or row["step"] <= step]
    write_rows(log, kept)
    for path in folder.glob("episodes/step-*.jsonl"):
        if int(path.stem.removeprefix("step-")) > step:
            path.unlink()


def checkpoint_steps(folder: Path) -> list[int]:
    return sorted(int(path.name.removeprefix("step-")) for path in folder.glob("checkpoints/step-*"))


def save_checkpoint(folder: Path, step: int, state: dict[str, Any], keep: int) -> None:
    """It gets its name when every rank has written its shard. Only then is an older one removed."""
    final = folder / "checkpoints" / f"step-{step:06d}"
    partial = final.with_name(".partial")
    distributed.broadcast_from_main(lambda: remove(partial))
    try:
        with warnings.catch_warnings(action="ignore"):  # it warns that one process is not distributed
            dcp.save(state, checkpoint_id=partial)
    except dcp.CheckpointException as error:
        shutil.rmtree(partial, ignore_errors=True)
        raise UserError(f"could not save {final} ({_cause(error)}); free some disk, then resume") from None

    def publish() -> None:
        write_json(partial / "checkpoint.json", {"step": step})
        partial.rename(final)
        for old in checkpoint_steps(folder)[:-keep]:
            remove(final.with_name(f"step-{old:06d}"))

    distributed.broadcast_from_main(publish)


def load_checkpoint(folder: Path, state: dict[str, Any]) -> int:
    """Load the latest checkpoint into `state`, whatever world size saved it. Returns its step, or 0."""
    if not (steps := checkpoint_steps(folder)):
        return 0
    path = folder / "checkpoints" / f"step-{steps[-1]:06d}"
    step = read_json(path / "checkpoint.json")["step"]
    try:
        with warnings.catch_warnings(action="ignore"):
            dcp.load(state, checkpoint_id=path)
    except dcp.CheckpointException as error:
        raise UserError(f"could not load {path} ({_cause(error)}); delete it to go back further") from None
    return step


def _cause(error: dcp.CheckpointException) -> str:
    failure, _ = next(iter(error.failures.values()))
    return (str(failure).splitlines() or [type(failure).__name__])[0]


@contextlib.contextmanager
def stop_requests() -> Iterator[list[int]]:
    """Collect a first SIGTERM or Ctrl-C, so that the step can end and be saved. A second acts at once."""
    received: list[int] = []

    def note(number: int, _: Any) -> None:
        # torchrun passes on a Ctrl-C that its workers have already had from the terminal.
        if received and distributed.world_size() == 1:
            raise KeyboardInterrupt
        received.append(number)

    before = {}
    if threading.current_thread() is threading.main_thread():  # no other thread gets signals
        for number in (signal.SIGINT, signal.SIGTERM):
            before[number] = signal.signal(number, note)
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def record_questions(folder: Path, data: Splits, resuming: bool) -> None:
    """Save which questions a stage holds out, and a hash of those that it trains on."""
    if resuming and _has_other_questions(folder, data):
        warn(f"stage {folder.name} goes on with other training questions than it began with")
        return
    held_out = {"valid": [task.id for task in data.valid], "test": [task.id for task in data.test]}
    write_json(folder / "questions.json", held_out | {"train_hash": _train_hash(data)}, indent=None)


def warn_of_a_moved_split(folder: Path, data: Splits) -> None:
    """`data.split` holds out a share of the file as it is now."""
    if _has_other_questions(folder, data):
        warn(
            f"data.split no longer divides the questions as it did for stage {folder.name}, which may have "
            "trained on some that are now held out; restore the file and the seed, or train again"
        )


def _has_other_questions(folder: Path, data: Splits) -> bool:
    file = folder / "questions.json"
    recorded = read_json(file).get("train_hash") if file.exists() else None
    return recorded not in (None, _train_hash(data))


def _train_hash(data: Splits) -> str:
    return digest(sorted(task.question for task in data.train))
