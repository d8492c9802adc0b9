"""The run folder: starting, resuming and branching a run, and what each stage keeps in it.

docs/config.md lists the files. Whatever is replaced is set aside, and a kill at any point leaves a run that
can go on.
"""

import contextlib
import itertools
import shutil
import subprocess
import time
import uuid
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch.distributed.checkpoint as dcp
from safetensors import SafetensorError

from nanocapo import cpu, distributed
from nanocapo.config import (
    SAVED_SETTINGS,
    Config,
    Stages,
    dump_stages,
    load_settings,
    load_stages,
    save_settings,
)
from nanocapo.data import Splits, load_data
from nanocapo.errors import UserError, warn
from nanocapo.model import check_start, fingerprint, save_model
from nanocapo.plugins import keep_plug_files
from nanocapo.records import Episode, write_episodes
from nanocapo.run.diagnosis import diagnose, logged_rows
from nanocapo.storage import (
    HOME,
    digest,
    lock_folder,
    read_json,
    read_rows,
    remove,
    replacing,
    write_json,
    write_rows,
    write_text,
)

# The settings that cannot make what is already trained untrue, and so may change on a resume.
MAY_CHANGE = {
    "out",
    "device",
    "cuda_graphs",
    "steps",
    "max_void_rate",
    "memory",
    "eval",
    "checkpoints",
    "wandb",
    "tensorboard",
}


class Start(NamedTuple):
    """How train.py was asked to start."""

    resume: bool
    from_stage: str | None
    from_run: Path


def kept_stages(stages: Stages, start: Start) -> dict[str, Path]:
    """The folders of the stages that are reused or resumed, and not started afresh."""
    if start.from_stage:
        if start.from_stage not in stages:
            raise UserError(f"there is no stage {start.from_stage}; choose from {', '.join(stages)}")
        names = list(stages)[: list(stages).index(start.from_stage)]
    else:
        run = start.from_run
        begun = [name for name in stages if has_trained(run / name) or (run / name / "model").is_dir()]
        names = begun if start.resume else []
    return {name: start.from_run / name for name in names}


@contextlib.contextmanager
def open_run(run: Path, stages: Stages, start: Start) -> Iterator[Stages]:
    """Lock the folder and make it ready. It gives the stages, the reused ones as they really were trained."""
    with contextlib.ExitStack() as stack:
        token = distributed.broadcast_from_main(lambda: f".{uuid.uuid4().hex}")
        if distributed.is_main():
            stack.enter_context(lock_folder(run))
            (run / token).touch()
        distributed.all_gather(None)
        if not all(distributed.all_gather((run / token).exists())):
            raise UserError(f"not every rank sees the same {run}; put out on a file system that they share")

        if distributed.is_main():
            (run / token).unlink()
            if start.from_stage:
                stages = _branch(run, stages, list(kept_stages(stages, start)), start.from_run)
            elif start.resume and (run / "config.yaml").exists():
                stages = _resume(run, stages)
            else:
                _start(run, stages)
            write_text(run / "config.yaml", dump_stages(stages))  # last: without it, a folder is not a run
            stack.enter_context(_recorded_launch(run))
        yield distributed.broadcast_from_main(lambda: stages)


def _start(run: Path, stages: Stages) -> None:
    config = run / "config.yaml"
    is_ours = config.exists() and config.read_bytes().startswith(b"version:")  # and not a person's own file
    stored = [*run.glob("*/checkpoints/step-*"), *run.glob("*/model")]
    if not is_ours or stored or any(row["step"] for row in read_rows(run / "metrics.jsonl")):
        _require_empty(run)
        return
    saved = _saved_stages(run, stages)  # it failed before its first step, and may simply be started again
    if saved != stages and any(has_trained(run / name) for name in saved):
        _set_aside(run, list(saved), kept=[])  # demonstrations that other settings wrote
        write_json(run / "reused.json", {"stages": []})


def _require_empty(run: Path) -> None:
    if _was_stopped_copying(run):
        raise UserError(f"{run} stopped while copying another run's stages; repeat the --from-run command")
    if any(not path.name.startswith(".") for path in run.iterdir()):
        raise UserError(f"{run} is not empty; pass --resume to go on with it, or choose another out")


def _resume(run: Path, stages: Stages) -> Stages:
    saved = _saved_stages(run, stages)
    reused = read_json(run / "reused.json")["stages"] if (run / "reused.json").exists() else []
    stages = stages | {name: saved[name] for name in reused if name in stages}  # as `_branch` did
    begun = [name for name in saved if has_trained(run / name)]
    if list(stages)[: len(begun)] != begun:
        raise UserError(f"{run} has trained stages {begun}; keep them first, or choose another out")
    stages = {name: with_markdown_of(saved, config) for name, config in stages.items()}
    free: Any = dict.fromkeys(MAY_CHANGE, True) | {"budget": {"stall"}}
    for name in begun:
        stages[name] = with_recipe_of(saved[name], stages[name])
        old = saved[name].model_dump(exclude=free)
        new = stages[name].model_dump(exclude=free)
        if old != new:
            raise UserError(
                f"stage {name} was trained with {_difference(old, new)}; "
                f"undo the change, or pass --from-stage {name} to train it again"
            )
        steps = saved[name].steps
        if stages[name].steps == steps:
            other_best = stages[name].checkpoints.best != saved[name].checkpoints.best
            if other_best and is_finished(run / name, steps):
                raise UserError(f"stage {name} has exported its model; for another, pass --from-stage {name}")
            continue
        checkpoints = checkpoint_steps(run / name)
        done = steps if is_finished(run / name, steps) else max(checkpoints, default=0)
        if name != begun[-1] or stages[name].steps < done:
            raise UserError(f"stage {name} is past that number of steps; pass --from-stage {name} to redo it")
        if (run / name / "model").exists() and not checkpoints:
            aside = _set_aside(run, list(saved), kept=list(saved)[: list(saved).index(name)])
            warn(f"stage {name} has no checkpoint, so it starts again from step 0; the old one is in {aside}")
            continue
        remove(run / name / "eval")  # or reports would give the old model's scores as those of the new steps
        if saved[name].kind == "sft":
            warn(
                f"stage {name} keeps the demonstrations that it wrote for {steps} steps; "
                f"for new ones, pass --from-stage {name}"
            )
    return stages


def with_recipe_of(saved: Config, config: Config) -> Config:
    """A stage keeps its encoder's pooling and length, unless they are set, and its reading of Markdown."""
    recipe = {
        "pooling": config.retriever.pooling or saved.retriever.pooling,
        "max_tokens": config.retriever.max_tokens or saved.retriever.max_tokens,
    }
    data = with_markdown_of({"": saved}, config).data
    return config.model_copy(update={"retriever": config.retriever.model_copy(update=recipe), "data": data})


def with_markdown_of(saved: Stages, config: Config) -> Config:
    """Unless it is set, a run goes on reading Markdown as it began, since that decides the passages' ids."""
    if not saved or "markdown" in config.data.model_fields_set:
        return config
    first = next(iter(saved.values()))
    data = config.data.model_copy(update={"markdown": first.data.markdown})
    return config.model_copy(update={"data": data})


def _saved_stages(run: Path, now: Stages) -> Stages:
    """As a run recorded them, but for the settings that belong to the whole of the present run."""
    whole = next(iter(now.values())).model_dump(include={"out", "device"})
    return {name: saved.model_copy(update=whole) for name, saved in load_stages(run / "config.yaml").items()}


def _difference(old: dict[str, Any], new: dict[str, Any]) -> str:
    key = next(key for key in old | new if old.get(key, ...) != new.get(key, ...))
    if isinstance(old.get(key), dict) and isinstance(new.get(key), dict):
        return f"{key}.{_difference(old[key], new[key])}"
    return f"{key}={old.get(key)}, not {new.get(key)}"


def _branch(run: Path, stages: Stages, reused: list[str], source: Path) -> Stages:
    """Reuse these stages of `source`. What `run` held of the others is set aside."""
    for name in reused:
        if not (source / name / "model" / SAVED_SETTINGS).exists():
            raise UserError(f"{source} has no finished stage {name}; train it, or name a run with --from-run")
    saved = _saved_stages(source, stages) if (source / "config.yaml").exists() else {}
    rows = [row for row in read_rows(source / "metrics.jsonl") if row["stage"] in reused]

    if source.resolve() == run.resolve() and saved:
        _set_aside(run, list(saved), reused)
        write_json(run / "reused.json", {"stages": reused})
    else:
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
    write_rows(run / "metrics.jsonl", rows)
    stages = {name: with_markdown_of(saved if reused else {}, config) for name, config in stages.items()}
    return stages | {name: saved[name] for name in reused}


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
            for link in run.glob(f"replaced.*/{name}"):  # those set aside earlier must follow it
                if link.is_symlink() and link.readlink() == Path("..", name):
                    link.unlink()
                    link.symlink_to(Path("..", aside.name, name))
            (run / name).rename(aside / name)
    return aside


def _was_stopped_copying(run: Path) -> bool:
    return (run / "reused.json").exists() and not (run / "config.yaml").exists()


@contextlib.contextmanager
def _recorded_launch(run: Path) -> Iterator[None]:
    """Which code each start used, and how long it took. One that is killed outright keeps `seconds: null`."""
    file = run / "launches.json"
    launches = read_json(file)["launches"] if file.exists() else []
    launch: dict[str, Any] = {
        "commit": None,
        "changed": None,
        "ranks": distributed.world_size(),
        "seconds": None,
    }
    if (HOME.parent / ".git").exists() and shutil.which("git"):  # an installed copy has no commit
        git = ["git", "-C", str(HOME)]
        launch["commit"] = subprocess.run(
            [*git, "rev-parse", "HEAD"], capture_output=True, text=True
        ).stdout.strip()
        launch["changed"] = bool(subprocess.run([*git, "status", "--porcelain"], capture_output=True).stdout)
    launches.append(launch)
    write_json(file, {"seconds": None, "launches": launches})
    began = time.perf_counter()
    try:
        yield
    finally:
        launch["seconds"] = round(time.perf_counter() - began)
        seconds = [launch["seconds"] for launch in launches]
        with contextlib.suppress(OSError):  # on a full disk, the error that ended the run matters more
            write_json(file, {"seconds": None if None in seconds else sum(seconds), "launches": launches})


# A stage's folder.


def has_trained(folder: Path) -> bool:
    """False for a stage that failed before it stored anything: its settings may still be fixed."""
    return any(folder.glob("episodes/*.jsonl")) or bool(checkpoint_steps(folder))


def is_finished(folder: Path, steps: int) -> bool:
    return (folder / "model" / SAVED_SETTINGS).exists() and load_settings(folder / "model").steps == steps


def checkpoint_steps(folder: Path) -> list[int]:
    return sorted(int(path.name.removeprefix("step-")) for path in folder.glob("checkpoints/step-*"))


def task_cache(folder: Path, config: Config) -> Path:
    """Where a stage's task source keeps its work. A stage that has trained cannot have other settings."""
    cache = folder / f"cache-{digest(config.model_dump(exclude=MAY_CHANGE, exclude_defaults=True))[:8]}"
    if cache.exists() or not has_trained(folder):
        return cache
    return max(folder.glob("cache-*"), key=lambda path: path.stat().st_mtime, default=cache)


def load_questions(folder: Path, config: Config) -> Splits:
    """A stage's data. It must be what the stage began with and, under a split, what earlier stages had."""
    data = load_data(config.data, config.retriever)
    is_split = config.data.split.test or config.data.split.valid
    for name, other in load_stages(folder.parent / "config.yaml").items():
        stage = folder.parent / name
        if not (stage == folder or (is_split and other.data == config.data)) or not has_trained(stage):
            continue
        stored = read_json(stage / "questions.json") if (stage / "questions.json").exists() else {}
        if "rows_hash" not in stored:  # it was begun when held-out questions stayed in train
            data = load_data(config.data, config.retriever, keep_leaked=True)
        if any(stored.get(key, now) != now for key, now in question_hashes(data).items()):
            raise UserError(
                f"stage {name} began with other training questions; restore them, "
                f"or pass --from-stage {name} to train it again"
            )
    if not data.train:
        raise UserError("every training question is also in data.valid or data.test; hold out fewer")
    return data


def question_hashes(data: Splits) -> dict[str, str]:
    return {
        "train_hash": digest(sorted(task.question for task in data.train)),
        "rows_hash": digest([(task.question, task.answers) for task in data.train]),
    }


def record_start(folder: Path, config: Config, model: Any, data: Splits) -> None:
    """Note the plug-ins, weights and questions that a stage starts from."""
    if has_trained(folder):
        check_start(model, config, folder)
    else:
        write_json(folder / "start.json", {"fingerprint": fingerprint(model)})
        held_out = {"valid": [task.id for task in data.valid], "test": [task.id for task in data.test]}
        write_json(folder / "questions.json", held_out | question_hashes(data), indent=None)
    keep_plug_files(config, folder)


def save_episodes(folder: Path, step: int, episodes: Sequence[Episode]) -> None:
    if distributed.is_main():
        write_episodes(folder / "episodes" / f"step-{step:06d}.jsonl", episodes)


def save_checkpoint(folder: Path, step: int, policy: Any, critic: Any) -> None:
    """It gets its name when every rank has written its shard. Only then is an older one removed."""
    final = folder / "checkpoints" / f"step-{step:06d}"
    partial = final.with_name(".partial")
    distributed.broadcast_from_main(lambda: remove(partial))
    try:
        with warnings.catch_warnings(action="ignore"):  # it warns that one process is not distributed
            dcp.save(_state(policy, critic), checkpoint_id=partial)
    except dcp.CheckpointException as error:
        shutil.rmtree(partial, ignore_errors=True)
        raise UserError(f"could not save {final} ({_cause(error)}); free some disk, then resume") from None
    if distributed.is_main():
        write_json(partial / "checkpoint.json", {"step": step})
        partial.rename(final)
        settings = policy.config.checkpoints
        for old in set(checkpoint_steps(folder)[: -settings.keep]) - {best_step(folder, settings.best)}:
            remove(final.with_name(f"step-{old:06d}"))


def best_step(folder: Path, metric: str | None, present: int = 0) -> int | None:
    """The first step with the highest value, of those whose weights are at hand; None if none has one."""
    at_hand = {0, present, *checkpoint_steps(folder)}
    rows = logged_rows(folder) if metric else []
    scores = {row["step"]: row[metric] for row in rows if metric in row and row["step"] in at_hand}
    return max(scores, key=scores.__getitem__, default=None)


def restore(folder: Path, policy: Any, critic: Any) -> int:
    """Load the last checkpoint, whatever number of ranks saved it, and forget what was logged after it."""
    step = max(checkpoint_steps(folder), default=0)
    if step:
        load_checkpoint(folder, step, policy, critic)
    if distributed.is_main():
        log = folder.parent / "metrics.jsonl"
        last = step or -1  # a fresh start is validated again: its settings may have been mended
        write_rows(log, [row for row in read_rows(log) if row["stage"] != folder.name or row["step"] <= last])
        for file in folder.glob("episodes/step-*.jsonl"):
            if int(file.stem.removeprefix("step-")) > step:
                file.unlink()
    return step


def load_checkpoint(folder: Path, step: int, policy: Any, critic: Any = None) -> None:
    path = folder / "checkpoints" / f"step-{step:06d}"
    read_json(path / "checkpoint.json")  # for its format version
    try:
        with warnings.catch_warnings(action="ignore"):
            dcp.load(_state(policy, critic), checkpoint_id=path)
    except dcp.CheckpointException as error:
        raise UserError(f"could not load {path} ({_cause(error)}); delete it to go back further") from None


def _state(policy: Any, critic: Any) -> dict[str, Any]:
    return {"policy": policy.state(), **({"critic": critic.state()} if critic else {})}


def _cause(error: dcp.CheckpointException) -> str:
    failure, _ = next(iter(error.failures.values()))
    return (str(failure).splitlines() or [type(failure).__name__])[0]


def export(folder: Path, policy: Any) -> None:
    """A collective: write the stage's model, from its last weights or from its best checkpoint."""
    config = policy.config
    rows = distributed.broadcast_from_main(lambda: logged_rows(folder))
    is_whole = any(row["step"] == 1 for row in rows)  # the log may have been deleted
    if is_whole and not any(row.get("grad_norm") for row in rows):
        evidence, remedy = next(iter(diagnose(folder, config)), ("every gradient was 0", "check the loss"))
        if config.loss.name == "clipped" or not any("grad_norm" in row for row in rows):
            raise UserError(f"stage {folder.name} made no update: {evidence}; {remedy}")
        # A user's loss may rightly be at its minimum, as in distilling from the policy's own start.
        warn(f"every gradient of stage {folder.name} was 0, so it learned nothing")
    step = distributed.broadcast_from_main(lambda: best_step(folder, config.checkpoints.best))
    if config.checkpoints.best and step is None:
        raise UserError(f"no step has a {config.checkpoints.best}; change checkpoints.best, then resume")
    if step:
        load_checkpoint(folder, step, policy)
    weights = {} if step == 0 else policy.gather_weights()  # at step 0, the start is best as it is
    distributed.broadcast_from_main(lambda: _write_model(folder, weights, config, step))


def _write_model(folder: Path, weights: dict[str, Any], config: Config, best: int | None) -> None:
    cpu.release_memory()  # a further copy of the model is about to be loaded
    remove(folder / "eval")  # a stage that was given more steps has scores of an older model
    try:
        with replacing(folder / "model") as partial:
            survives = save_model(weights, config, partial, folder)
            write_json(folder / "export.json", {"best_step": best, "survives_rounding": survives})
            save_settings(config, partial)
    except Exception as error:
        # The tokenizer's writer raises a bare Exception.
        if not isinstance(error, OSError | SafetensorError) and "os error" not in str(error):
            raise
        raise UserError(f"could not save {folder / 'model'} ({error}); free some disk, then resume") from None
