"""The runs of a sweep, each a train.py process: one at a time on each GPU, or on the CPU."""

import contextlib
import fcntl
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from nanocapo.config import Config, Stages, load_stages
from nanocapo.errors import UserError, printable
from nanocapo.run.folders import MAY_CHANGE, is_finished
from nanocapo.storage import HOME, read_json, remove


@dataclass(eq=False)
class Job:
    folder: Path
    arguments: list[str]  # of train.py
    stages: Stages
    source: "Job | None"  # the job that trains its first stages
    ended: bool = False
    error: str | None = None

    @property
    def log(self) -> Path:
        return self.folder.with_name(f"{self.folder.name}.log")


def train_job(folder: Path, config: str, overrides: list[str], source: Job | None) -> Job:
    overrides = [*overrides, f"out={json.dumps(str(folder), ensure_ascii=False)}"]
    return Job(folder, [f"--config={config}", *overrides], load_stages(config, overrides), source)


@contextlib.contextmanager
def sole_sweep(out: Path) -> Iterator[int]:
    """A lock that runs inherit, so that one which outlives a killed sweep is waited for."""
    if (out / "config.yaml").exists():
        raise UserError(f"{out} holds a run of train.py; choose another --out")
    out.mkdir(parents=True, exist_ok=True)
    with (out / ".lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            print(f"waiting for another sweep, or a run that it left, to finish in {out}", flush=True)
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield lock.fileno()


def run_jobs(jobs: Sequence[Job], lock: int) -> None:
    """A job that fails gets an `error`, and so do those that start from it. The others go on."""
    for job in jobs:
        _refuse_other_settings(job)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    waiting = list(jobs)
    free = _gpus(jobs)
    running: dict[Job, tuple[subprocess.Popen, str | None]] = {}
    try:
        while waiting or running:
            for job in [job for job in waiting if not job.source or job.source.ended]:
                if job.source and job.source.error:
                    waiting.remove(job)
                    _end(job, job.source.error)
                elif _is_done(job):
                    waiting.remove(job)
                    _end(job, None)
                elif free:
                    waiting.remove(job)
                    gpu = free.pop(0)
                    running[job] = _start(job, gpu, lock), gpu
            time.sleep(0.1)
            for job, (process, gpu) in list(running.items()):
                if process.poll() is not None:
                    del running[job]
                    free.append(gpu)
                    _end(job, _cause(job, process.returncode))
    finally:
        for process, _ in running.values():  # each saves its step first
            process.terminate()
        for process, _ in running.values():
            process.wait()


def _gpus(jobs: Sequence[Job]) -> list[str | None]:
    """Each as CUDA_VISIBLE_DEVICES names it. On a CPU there is one place, None."""
    count = torch.cuda.device_count()
    on_cpu = any(config.device == "cpu" for job in jobs for config in job.stages.values())
    if on_cpu or not count:
        return [None]
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return [*visible.split(",")[:count]] if visible else [*map(str, range(count))]


def _refuse_other_settings(job: Job) -> None:
    """A finished stage stays as it is, so its arm would be reported under settings that it never had."""
    if not (job.folder / "config.yaml").exists():
        return
    for name, saved in load_stages(job.folder / "config.yaml").items():
        wanted = job.stages.get(name)
        if (job.folder / name / "model").exists() and not (
            wanted and trained_as(wanted) == trained_as(saved)
        ):
            raise UserError(
                f"{job.folder} had other settings in stage {name}; undo that, or choose another --out"
            )


def trained_as(config: Config) -> dict[str, Any]:
    """A stage's settings, without those that a resume may change to no effect on what is learned."""
    return config.model_dump(exclude=set(MAY_CHANGE) - {"steps"}, exclude_defaults=True)


def _is_done(job: Job) -> bool:
    name, config = list(job.stages.items())[-1]
    if not config.data.test and not config.data.split.test:  # nothing will be scored
        return is_finished(job.folder / name, config.steps)
    summary = job.folder / name / "eval/summary.json"
    return summary.exists() and not any(read_json(summary)["unscored"].values())


def _start(job: Job, gpu: str | None, lock: int) -> subprocess.Popen:
    how = ["--resume"]
    if job.source and not (job.folder / "config.yaml").exists():
        first_own = list(job.stages)[len(job.source.stages)]
        how = [f"--from-stage={first_own}", f"--from-run={job.source.folder}"]
    print(f"training {job.folder}; its log is {job.log.name}", flush=True)
    job.log.parent.mkdir(parents=True, exist_ok=True)
    with job.log.open("a") as log:
        return subprocess.Popen(
            [sys.executable, "-u", (HOME / "train.py").resolve(), *job.arguments, *how],
            env=os.environ | ({"CUDA_VISIBLE_DEVICES": gpu} if gpu else {}),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=[lock],
            start_new_session=True,  # or Ctrl-C would reach it twice, and the second does not wait to save
        )


def _cause(job: Job, code: int) -> str | None:
    if code < 0:
        return f"it was killed by {signal.Signals(-code).name}"
    if code:
        lines = job.log.read_text(errors="replace").strip().splitlines()
        return lines[-1].removeprefix("error: ") if lines else f"its exit status was {code}"
    return None


def _end(job: Job, error: str | None) -> None:
    job.ended = True
    job.error = error
    if error:
        print(printable(f"{job.folder} failed: {error}"), flush=True)
        return
    for name in job.stages:  # the optimiser states of every run would fill a disk
        remove(job.folder / name / "checkpoints")
