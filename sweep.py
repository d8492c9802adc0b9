"""Did a change help? Train every arm with every seed, and compare each arm with the first.

    python sweep.py --config multihop_short --vary stages.rl.capo.mode=off,units --seeds 3 --out runs/capo

Several --vary make a grid, and several --config files are arms too. Stages that arms have in common are
trained once. Run it again to go on after a stop. It writes summary.json and report.html; see docs/sweeps.md.
"""

import argparse
import fcntl
import functools
import itertools
import json
import os
import re
import signal
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from nanocapo import preflight
from nanocapo.config import Config, Stages, dump_stages, load_stages
from nanocapo.data import listed
from nanocapo.errors import UserError, printable, run_command
from nanocapo.plugins import plug_files
from nanocapo.run import report, scores
from nanocapo.run.folders import MAY_CHANGE, checkpoint_steps, is_finished
from nanocapo.run.scores import MEASURES, Summary, Table, format_score
from nanocapo.storage import HOME, digest, file_hash, file_stamps, read_json, read_rows, remove, write_json

MAX_RUNS = 500


@dataclass(eq=False)
class Job:
    """One run of train.py."""

    folder: Path
    arguments: list[str]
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


def parse_vary(text: str) -> list[str]:
    """`a=1,[2,3]` gives `a=1` and `a=[2,3]`: a comma inside brackets or double quotes is part of a value."""
    key, _, written = text.partition("=")
    values = [""]
    depth = 0
    for piece in re.findall(r'"[^"]*"|.', written):
        depth += (piece in ("[", "{")) - (piece in ("]", "}"))
        if piece == "," and not depth:
            values.append("")
        else:
            values[-1] += piece
    if not key or not all(value.strip() for value in values):
        raise UserError(f"--vary {text} lacks a key or a value; write --vary KEY=A,B")
    return [f"{key.strip()}={value.strip()}" for value in values]


def list_arms(args: argparse.Namespace) -> dict[str, list[str]]:
    """Each arm's name, and its config followed by its overrides."""
    axes = [parse_vary(text) for text in args.vary]
    varied = [axis[0].partition("=")[0] for axis in axes]
    keys = varied + [override.partition("=")[0] for override in args.overrides]
    for key in keys:
        if key.rpartition(".")[2] in ("seed", "out") and not key.endswith("data.seed"):
            raise UserError(f"a sweep sets {key} itself; use --seeds and --out")
        if key in varied and keys.count(key) > 1:
            raise UserError(f"{key} is set twice; give all of its values in one --vary")

    arms = {}
    for config, *choices in itertools.product(args.config, *axes):
        named = [config] if len(args.config) > 1 or not choices else []
        name = ", ".join(named + choices)
        if name in arms:
            raise UserError(f"the arm {name} is given twice; give it once")
        # General keys go first, or `harness=search` would undo `harness.k=5`.
        overrides = sorted([*args.overrides, *choices], key=lambda text: text.partition("=")[0].count("."))
        arms[name] = [config, *overrides]
        if len(arms) * args.seeds > MAX_RUNS:
            raise UserError(f"that is over {MAX_RUNS} runs; vary less, or use fewer seeds")
    return arms


def check_arms(arms: dict[str, list[str]]) -> None:
    """Every mistake that can be found before the first run starts."""
    seen: dict[str, str] = {}
    for name, (config, *overrides) in arms.items():
        stages = load_stages(config, overrides)
        preflight.check(stages)
        data = list(stages.values())[-1].data
        if not (data.test or data.split.test):
            raise UserError(f"the arm {name} has no test questions to be compared on; set data.test")
        twin = seen.setdefault(dump_stages(stages), name)
        if twin != name:
            raise UserError(f"the arms {twin} and {name} have the same settings; give each once")


def trained_as(config: Config) -> dict[str, Any]:
    """A stage's settings, without those that a resume may change to no effect on what is learned."""
    return config.model_dump(exclude=set(MAY_CHANGE) - {"steps"}, exclude_defaults=True)


def plan(arms: dict[str, list[str]], seeds: int, out: Path) -> tuple[list[Job], dict[str, list[Job]]]:
    """All jobs in order, and each arm's by seed. Wherever arms part ways, a job trains what they share."""
    runs = []
    for seed in range(seeds):  # seed by seed, so that a first comparison comes early
        for name, (config, *overrides) in arms.items():
            overrides.append(f"seed={seed}")
            settings = [(stage, trained_as(own)) for stage, own in load_stages(config, overrides).items()]
            prefixes = {stage: digest(settings[:count]) for count, (stage, _) in enumerate(settings, 1)}
            runs.append((name, seed, config, overrides, prefixes))
    users = Counter(prefix for *_, prefixes in runs for prefix in prefixes.values())

    jobs: dict[Path, Job] = {}
    by_arm: dict[str, list[Job]] = {name: [] for name in arms}
    for name, seed, config, overrides, prefixes in runs:
        source = None
        for count, (stage, following) in enumerate(itertools.pairwise(prefixes), 1):
            if users[prefixes[stage]] > users[prefixes[following]]:  # some run goes another way from here
                folder = out / "shared" / f"{stage}-{prefixes[stage][:8]}"
                later = [f"stages.{other}=null" for other in list(prefixes)[count:]]
                source = jobs.setdefault(folder, train_job(folder, config, overrides + later, source))
        readable = re.sub(r"[^A-Za-z0-9_.=]+", "-", name).strip("-.")
        folder = out / f"{readable[-60:]}-{digest(name)[:4]}" / f"seed-{seed}"
        jobs[folder] = train_job(folder, config, overrides, source)
        by_arm[name].append(jobs[folder])
    return list(jobs.values()), by_arm


def run_jobs(jobs: Sequence[Job], out: Path) -> None:
    """One at a time on each GPU. A job that fails gets an `error`, and so do those that start from it."""
    if (out / "config.yaml").exists():
        raise UserError(f"{out} holds a run of train.py; choose another --out")
    out.mkdir(parents=True, exist_ok=True)
    lock = (out / ".lock").open("w")  # runs inherit it, so one that outlives a killed sweep is waited for
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    waiting = list(jobs)
    free = list_gpus(jobs)
    running: dict[Job, tuple[subprocess.Popen, str | None]] = {}
    try:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            print(f"waiting for another sweep, or a run that it left, to finish in {out}", flush=True)
            fcntl.flock(lock, fcntl.LOCK_EX)
        for job in jobs:
            refuse_other_settings(job)
            refuse_other_files(job)
        files = {file for job in jobs for config in job.stages.values() for file in input_files(config)}
        at_start = versions(files)

        while waiting or running:
            if edited := [name for name, now in versions(files).items() if now != at_start[name]]:
                raise UserError(f"{edited[0]} was edited during the sweep; restore it, and run this again")
            for job in [job for job in waiting if not job.source or job.source.ended]:
                inherited = job.source.error if job.source else None
                if inherited or is_done(job):
                    waiting.remove(job)
                    end(job, inherited)
                elif free:
                    waiting.remove(job)
                    gpu = free.pop(0)
                    running[job] = start(job, gpu, lock.fileno()), gpu
            time.sleep(0.1)
            for job, (process, gpu) in list(running.items()):
                if process.poll() is not None:
                    del running[job]
                    free.append(gpu)
                    end(job, failure(job, process.returncode))
    finally:
        for process, _ in running.values():  # each saves its step first
            process.terminate()
        for process, _ in running.values():
            process.wait()
        lock.close()


def list_gpus(jobs: Sequence[Job]) -> list[str | None]:
    """Each as CUDA_VISIBLE_DEVICES names it. On a CPU there is one place, None."""
    count = torch.cuda.device_count()
    if not count or any(config.device == "cpu" for job in jobs for config in job.stages.values()):
        return [None]
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return [*visible.split(",")[:count]] if visible else [*map(str, range(count))]


def refuse_other_settings(job: Job) -> None:
    """A finished stage stays as it is, so its arm would be reported under settings that it never had."""
    file = job.folder / "config.yaml"
    if not file.exists():
        return
    for name, saved in load_stages(file).items():
        same = name in job.stages and trained_as(job.stages[name]) == trained_as(saved)
        if (job.folder / name / "model").exists() and not same:
            raise UserError(f"{job.folder} had other settings in stage {name}; undo that, or change --out")


def input_files(config: Config) -> list[Path]:
    """A stage's plug-in files and question files."""
    questions = [Path(name).expanduser() for name in listed(config.data.train) + listed(config.data.test)]
    return [*itertools.chain(*plug_files(config).values()), *filter(os.path.isfile, questions)]


def versions(files: Iterable[Path]) -> dict[str, str]:
    return {stamp[0]: hash_at(stamp) for stamp in file_stamps(files)}


@functools.cache
def hash_at(stamp: tuple) -> str:
    """A file is read again only once it has been written to."""
    return file_hash(Path(stamp[0]))


def refuse_other_files(job: Job) -> None:
    """An edit between two runs would be credited to their settings. A stage that saved nothing is free."""
    record = job.log.with_suffix(".files.json")
    recorded = read_json(record) if record.exists() else {}
    present = {}
    for stage, config in job.stages.items():
        has_weights = (job.folder / stage / "model").exists() or checkpoint_steps(job.folder / stage)
        for name, version in versions(input_files(config)).items():
            if has_weights and recorded.get(name, version) != version:
                raise UserError(f"{name} has changed since {job.folder} used it; restore it, or change --out")
            present[name] = version
    write_json(record, present)


def is_done(job: Job) -> bool:
    name, config = list(job.stages.items())[-1]
    if config.data.test or config.data.split.test:
        return scores.is_scored(job.folder / name / "eval")
    return is_finished(job.folder / name, config.steps)


def start(job: Job, gpu: str | None, lock: int) -> subprocess.Popen:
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


def failure(job: Job, status: int) -> str | None:
    if status < 0:
        return f"it was killed by {signal.Signals(-status).name}"
    if status:
        last_line = job.log.read_text(errors="replace").strip().rpartition("\n")[2]
        return last_line.removeprefix("error: ") or f"its exit status was {status}"
    return None


def end(job: Job, error: str | None) -> None:
    job.ended = True
    job.error = error
    if error:
        print(printable(f"{job.folder} failed: {error}"), flush=True)
        return
    for name in job.stages:  # the optimiser states of every run would fill a disk
        remove(job.folder / name / "checkpoints")


def evaluations(jobs: list[Job], stage: int = -1) -> dict[int, Path]:
    """By seed, of the runs that finished."""
    name = list(jobs[0].stages)[stage]
    folders = {seed: job.folder / name / "eval" for seed, job in enumerate(jobs) if not job.error}
    return {seed: folder for seed, folder in folders.items() if (folder / "summary.json").exists()}


def paired_differences(ours: dict[int, Path], theirs: dict[int, Path]) -> tuple[Summary, list[str]]:
    """For each measure, over the seeds that both have and the questions that every run scored; and notes."""
    seeds = [seed for seed in ours if seed in theirs]
    if not seeds:
        return {}, []
    try:
        result = scores.compare([ours[s] for s in seeds], [theirs[s] for s in seeds], same_seeds=True)
    except UserError as error:
        return {}, [str(error)]
    if len(seeds) < max(len(ours), len(theirs)):
        result["warnings"].append(f"only the seeds {seeds} finished on both sides, and are compared")
    measures = {}
    for name, pair in result["measures"].items():
        measures[name] = {key: pair[key] for key in ("difference", "interval", "detectable")}
        measures[name] |= {"seeds": seeds, "questions": pair["n"]}
    return measures, result["warnings"]


def mean_total(jobs: list[Job], prefix: str) -> float:
    """A finished run's sum of the metrics whose names start so, shared stages included."""
    logs = [read_rows(job.folder / "metrics.jsonl") for job in jobs if not job.error]
    values = [value for rows in logs for row in rows for key, value in row.items() if key.startswith(prefix)]
    return sum(values) / max(len(logs), 1)


def summarize_arm(jobs: list[Job], first: list[Job], out: Path) -> Summary:
    """An arm's entry in summary.json. It holds no time, and no path of the machine, so it repeats."""
    final = evaluations(jobs)
    summaries = {seed: scores.read_evaluation(folder)[0] for seed, folder in final.items()}
    arm: Summary = {
        "runs": [str(job.folder.relative_to(out)) for job in jobs],
        "failed": {seed: job.error for seed, job in enumerate(jobs) if job.error},
        "scores": {},
        "tokens_trained": mean_total(jobs, "tokens_trie"),
    }
    for name in MEASURES:
        if seeds := {seed: own[name] for seed, own in summaries.items() if own.get(name) is not None}:
            arm["scores"][name] = {"mean": fmean(seeds.values()), "seeds": seeds}

    notes = [f"seed {seed} failed: {error}" for seed, error in arm["failed"].items()]
    if len(final) == 1:
        notes.append("it has one seed, so its intervals are over questions alone")
    for seed, summary in summaries.items():
        if lost := sum(summary["unscored"].values()):
            notes.append(f"a failing service left {lost} questions of seed {seed} unscored; run this again")
    others = {
        "against_first": evaluations(first) if jobs is not first else {},
        "against_stage_before": evaluations(jobs, -2) if len(jobs[0].stages) > 1 else {},
    }
    for key, other in others.items():
        arm[key], warnings = paired_differences(final, other)
        column = key.replace("_", " ")
        for warning in warnings:
            notes.append(f"{column}: {warning}".replace(f"{out}/", ""))
    return arm | {"notes": notes}


def sweep_table(arms: list[Summary], measure: str) -> Table:
    table = [
        ["arm", measure, "by seed", "against the first arm", "could have seen", "against its stage before"]
    ]
    for arm in arms:
        line = [arm["name"], "-", "-", "-", "-", "-"]
        if score := arm["scores"].get(measure):
            line[1] = format_score(measure, score["mean"])
            line[2] = " ".join(format_score(measure, value) for value in score["seeds"].values())
        if pair := arm["against_first"].get(measure):
            line[3] = format_score(measure, pair["difference"], pair["interval"], "+")
            line[4] = format_score(measure, pair["detectable"]) if pair["detectable"] else "(no spread)"
        if pair := arm["against_stage_before"].get(measure):
            line[5] = format_score(measure, pair["difference"], pair["interval"], "+")
        table.append(line)
    return table


def write_results(by_arm: dict[str, list[Job]], metric: str, out: Path) -> None:
    """summary.json, report.html, and the leading table on the terminal."""
    first = next(iter(by_arm.values()))
    arms = [{"name": name} | summarize_arm(jobs, first, out) for name, jobs in by_arm.items()]
    write_json(out / "summary.json", {"metric": metric, "arms": arms})
    notes = [f"{arm['name']}: {note}" for arm in arms for note in arm["notes"]]
    scored = [name for name in MEASURES if any(name in arm["scores"] for arm in arms)]
    if scored and metric not in scored:
        notes.append(f"no arm has {metric}; pass --metric with one of {', '.join(scored)}")
    table = sweep_table(arms, metric)
    print(scores.format_table(table), *map(printable, notes), f"report: {out / 'report.html'}", sep="\n")

    costs = [["arm", "trie tokens a run, in one epoch", "minutes of steps a run"]]
    links = []
    curves: dict[str, list[dict[str, report.Curve]]] = {name: [] for name in by_arm}
    for arm, (name, jobs) in zip(arms, by_arm.items()):
        minutes = mean_total(jobs, "time/") / 60
        costs.append([name, f"{arm['tokens_trained']:,.0f}", f"{minutes:.1f}"])
        for seed, job in enumerate(jobs):
            if not job.error:
                links.append((f"{name}, seed {seed}", arm["runs"][seed]))
                rows = read_rows(job.folder / "metrics.jsonl")
                curves[name].append(report.logged_curves(rows, list(job.stages)[-1]))
    sections: list[dict[str, Any]] = [
        {
            "title": "Differences, with 95% intervals over seeds and questions",
            "notes": notes,
            "tables": [table],
        },
        {"title": "The last stage, as a mean of seeds", "charts": report.sweep_charts(curves)},
        {"title": "Other measures", "tables": [sweep_table(arms, name) for name in scored if name != metric]},
        {"title": "Runs, with a shared stage counted in each", "tables": [costs], "links": links},
    ]
    report.write_page(out, sections)


def main() -> None:
    parser = argparse.ArgumentParser(description="Train several arms and seeds, and compare them.")
    parser.add_argument("--config", required=True, action="append", metavar="FILE")
    parser.add_argument("--vary", action="append", default=[], metavar="KEY=A,B")
    parser.add_argument("--seeds", type=int, default=3, metavar="N", help="0 to N - 1 (default: 3)")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    parser.add_argument("--metric", choices=MEASURES, help="the score to lead with (default: by the reward)")
    parser.add_argument("overrides", nargs="*", metavar="key.sub=value", help="for every arm")
    args = parser.parse_intermixed_args()
    if args.seeds < 1:
        raise UserError("--seeds must be 1 or more")

    arms = list_arms(args)
    check_arms(arms)
    jobs, by_arm = plan(arms, args.seeds, args.out)
    run_jobs(jobs, args.out)
    first = next(iter(by_arm.values()))[0]
    reward = list(first.stages.values())[-1].reward.name
    write_results(by_arm, args.metric or ("retrieval_recall" if reward == "evidence" else "f1"), args.out)
    if any(job.error for job in jobs):
        raise UserError("some runs failed, as listed above; fix the cause, and run this again")


if __name__ == "__main__":
    run_command(main)
