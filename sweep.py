"""Did a change help? Train every arm with every seed, and compare each arm with the first.

    python sweep.py --config multihop_short --vary stages.rl.capo.mode=off,units --seeds 3 --out runs/capo

Several --vary make a grid, and several --config files are arms too. Stages that arms have in common are
trained once. Run it again to go on after a stop. It writes summary.json and report.html; see docs/sweeps.md.
"""

import argparse
import fcntl
import itertools
import json
import os
import re
import signal
import subprocess
import sys
import time
from collections import Counter, defaultdict
from pathlib import Path
from statistics import fmean
from typing import Any

from nanocapo import flags

if __name__ == "__main__":
    flags.sweep()  # answers --help before the slow imports

import torch

from nanocapo import preflight
from nanocapo.config import Config, dump_stages, load_stages
from nanocapo.errors import UserError, printable, run_command
from nanocapo.eval import has_test
from nanocapo.plugins import plug_files
from nanocapo.run import report, scores
from nanocapo.run.folders import MAY_CHANGE, checkpoint_steps, is_finished, with_recipe_of
from nanocapo.run.scores import MEASURES, Row, Summary, Table, format_difference, format_score
from nanocapo.storage import HOME, digest, read_json, read_rows, remove, write_json

MAX_RUNS = 500


class Job:
    """One run of train.py. Its `source` is the job that trains its first stages."""

    def __init__(self, folder: Path, arguments: list[str], source: "Job | None" = None) -> None:
        config, *overrides = arguments
        self.folder = folder
        self.log = Path(f"{folder}.log")
        self.arguments = arguments
        self.stages = load_stages(config, overrides)
        self.last = list(self.stages)[-1]
        self.source = source
        self.ended = False
        self.error = ""


Arms = dict[str, list[Job]]  # by name, then by seed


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
    values = [value.strip() for value in values]
    if not all(values):
        raise UserError(f"--vary {text} lacks a value; write --vary KEY=A,B")
    return [f"{key.strip()}={value}" for value in values]


def list_arms(args: argparse.Namespace) -> dict[str, list[str]]:
    """Each arm's name, and its config followed by its overrides."""
    for text in args.vary + args.overrides:
        if re.match(r"(stages\.[^.]+\.)?(seed|out)=", text):
            raise UserError(f"a sweep cannot take {text}; use --seeds and --out")
    arms = {}
    for config, *choices in itertools.product(args.config, *map(parse_vary, args.vary)):
        named = choices if choices and len(args.config) == 1 else [config, *choices]
        overrides = args.overrides + choices
        # General keys go first, or `harness=search` would undo `harness.k=5`.
        overrides.sort(key=lambda text: text.partition("=")[0].count("."))
        arms[", ".join(named)] = [config, *overrides]
        if len(arms) * args.seeds > MAX_RUNS:
            raise UserError(f"that is over {MAX_RUNS} runs; vary less, or use fewer seeds")
    return arms


def check_arms(arms: Arms) -> None:
    """Every mistake that can be found before the first run starts."""
    seen: dict[str, str] = {}
    for name, [job, *_] in arms.items():
        preflight.check(job.stages)
        if not has_test(job.stages[job.last]):
            raise UserError(f"the arm {name} has no test questions to be compared on; set data.test")
        twin = seen.setdefault(dump_stages(job.stages), name)
        if twin != name:
            raise UserError(f"the arms {twin} and {name} have the same settings; give each once")


def trained_as(config: Config) -> dict[str, Any]:
    """A stage's settings, without those that a resume may change to no effect on what is learned."""
    settings = config.model_dump(exclude=set(MAY_CHANGE) - {"steps"}, exclude_defaults=True)
    if config.checkpoints.best:  # these choose the model that is exported
        settings["best"] = [config.checkpoints.best, config.eval.every]
    return settings


def stage_hashes(job: Job) -> list[str]:
    """For each stage, a hash of its settings and of those of the stages before it."""
    settings = []
    hashes = []
    for name, config in job.stages.items():
        settings.append((name, trained_as(config)))
        hashes.append(digest(settings))
    return hashes


def plan(arms: dict[str, list[str]], seeds: int, out: Path) -> tuple[list[Job], Arms]:
    """All jobs in order, and each arm's. Wherever arms part ways, a job trains what they share."""
    by_arm: Arms = defaultdict(list)
    runs = []
    users: Counter[str] = Counter()
    for seed in range(seeds):  # seed by seed, so that a first comparison comes early
        for name, arguments in arms.items():
            readable = re.sub(r"[^A-Za-z0-9_.=]+", "-", name).strip("-.")
            folder = out / f"{readable[-60:]}-{digest(name)[:4]}"
            job = Job(folder / f"seed-{seed}", [*arguments, f"seed={seed}"])
            by_arm[name].append(job)
            runs.append(job)
            users.update(stage_hashes(job))

    jobs = {}
    for job in runs:
        later = list(job.stages)
        for so_far, with_next in itertools.pairwise(stage_hashes(job)):
            stage = later.pop(0)
            if users[so_far] > users[with_next]:  # some run goes another way from here
                folder = out / f"shared/{stage}-{so_far[:8]}"
                if folder not in jobs:
                    without_later = [f"stages.{name}=null" for name in later]
                    jobs[folder] = Job(folder, job.arguments + without_later, job.source)
                job.source = jobs[folder]
        jobs[job.folder] = job
    return list(jobs.values()), by_arm


def run_jobs(jobs: list[Job], out: Path) -> None:
    """One at a time on each GPU. A job that fails gets an `error`, and so do those that start from it."""
    if (out / "config.yaml").exists():
        raise UserError(f"{out} holds a run of train.py; choose another --out")
    out.mkdir(parents=True, exist_ok=True)
    lock = (out / ".lock").open("w")  # runs inherit it, so one that outlives a killed sweep is waited for
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    free = list_gpus(jobs)
    running: dict[Any, Any] = {}
    try:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            print(f"waiting for another sweep, or a run that it left, to finish in {out}", flush=True)
            fcntl.flock(lock, fcntl.LOCK_EX)
        for job in jobs:
            refuse_other_settings(job)

        while not all(job.ended for job in jobs):
            for job in jobs:
                if job.ended or (job.source and not job.source.ended):
                    continue
                if job in running:
                    process, gpu = running[job]
                    if process.poll() is not None:
                        del running[job]
                        free.append(gpu)
                        end(job, failure(job, process.returncode))
                elif job.source and job.source.error:
                    end(job, job.source.error)
                elif is_done(job):
                    end(job)
                elif free:
                    refuse_edits(jobs)
                    gpu = free.pop(0)
                    running[job] = start(job, gpu, lock.fileno()), gpu
            time.sleep(0.1)
        refuse_edits(jobs)
    finally:
        for process, _ in running.values():  # each saves its step first
            process.terminate()
        for process, _ in running.values():
            process.wait()
        lock.close()


def list_gpus(jobs: list[Job]) -> list[str]:
    """Each as CUDA_VISIBLE_DEVICES names it. On a CPU there is one place, with no name."""
    count = torch.cuda.device_count()
    if not count or any(job.stages[job.last].device == "cpu" for job in jobs):
        return [""]
    if visible := os.environ.get("CUDA_VISIBLE_DEVICES"):
        return visible.split(",")[:count]
    return list(map(str, range(count)))


def refuse_other_settings(job: Job) -> None:
    """A finished stage stays as it is, so its arm would be reported under settings that it never had."""
    file = job.folder / "config.yaml"
    if not file.exists():
        return
    for name, saved in load_stages(file).items():
        same = name in job.stages and trained_as(with_recipe_of(saved, job.stages[name])) == trained_as(saved)
        if (job.folder / name / "model").exists() and not same:
            raise UserError(f"{job.folder} had other settings in stage {name}; undo that, or change --out")


def has_weights(stage: Path) -> bool:
    return (stage / "model").exists() or bool(checkpoint_steps(stage))


def refuse_edits(jobs: list[Job]) -> None:
    """An edit between two runs would be credited to their settings. Each stage records what it used."""
    advice = "restore the file, and remove any run that used the edited one; or change --out"
    first_with: dict[str, tuple[str, Path]] = {}  # by data settings
    for job in jobs:
        for name, config in job.stages.items():
            stage = job.folder / name
            if not has_weights(stage):
                continue
            files = itertools.chain(*plug_files(config).values())
            present = [file.read_bytes() for file in files]
            for copy in stage.glob("plugins/*/*.py"):
                if copy.read_bytes() not in present:
                    raise UserError(f"{copy.name} is no longer the same as {copy}; {advice}")
            if questions := read_json(stage / "questions.json").get("rows_hash"):
                expected, other = first_with.setdefault(str(config.data), (questions, stage))
                if questions != expected:
                    raise UserError(f"{other} and {stage} had different training questions; {advice}")


def is_done(job: Job) -> bool:
    config = job.stages[job.last]
    stage = job.folder / job.last
    if has_test(config):
        return scores.is_scored(stage / "eval")
    return is_finished(stage, config.steps)


def start(job: Job, gpu: str, lock: int) -> subprocess.Popen:
    for name in job.stages:
        if not has_weights(job.folder / name):  # a plug-in that failed at once may have been mended
            remove(job.folder / name / "plugins")
    out = json.dumps(str(job.folder), ensure_ascii=False)
    script = (HOME / "train.py").resolve()
    command: list[Any] = [sys.executable, "-u", script, "--config", *job.arguments, f"out={out}"]
    if job.source and not (job.folder / "config.yaml").exists():
        first_own = list(job.stages)[len(job.source.stages)]
        command += [f"--from-stage={first_own}", f"--from-run={job.source.folder}"]
    else:
        command.append("--resume")
    print(f"training {job.folder}; its log is {job.log.name}", flush=True)
    job.log.parent.mkdir(parents=True, exist_ok=True)
    with job.log.open("a") as log:
        return subprocess.Popen(
            command,
            env=os.environ | {"CUDA_VISIBLE_DEVICES": gpu} if gpu else None,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=[lock],
            start_new_session=True,  # or Ctrl-C would reach it twice, and the second does not wait to save
        )


def failure(job: Job, status: int) -> str:
    if status <= 0:
        return f"it was killed by signal {-status}" if status else ""
    log = job.log.read_text(errors="replace")
    return log.strip().rpartition("\n")[2] or f"its exit status was {status}"


def end(job: Job, error: str = "") -> None:
    job.ended = True
    job.error = printable(error)
    if error:
        print(f"{job.folder} failed: {job.error}", flush=True)
        return
    for name in job.stages:  # the optimiser states of every run would fill a disk
        remove(job.folder / name / "checkpoints")


def evaluations(jobs: list[Job], stage: str) -> dict[int, Path]:
    """By seed, of the runs that finished."""
    found = {}
    for seed, job in enumerate(jobs):
        folder = job.folder / stage / "eval"
        if not job.error and (folder / "summary.json").exists():
            found[seed] = folder
    return found


def logged_rows(jobs: list[Job]) -> list[Row]:
    """The metrics of the runs that finished, shared stages included."""
    rows = []
    for job in jobs:
        if not job.error:
            rows += read_rows(job.folder / "metrics.jsonl")
    return rows


def mean_total(jobs: list[Job], prefix: str) -> float:
    """A finished run's sum of the metrics whose names start so."""
    total = 0
    for row in logged_rows(jobs):
        total += sum(row[key] for key in row if key.startswith(prefix))
    finished = sum(not job.error for job in jobs)
    return total / max(finished, 1)


def summarize_arm(jobs: list[Job], first: list[Job], out: Path) -> Summary:
    """An arm's entry in summary.json. It holds no time, and no path of the machine, so it repeats."""
    failed = {seed: job.error for seed, job in enumerate(jobs) if job.error}
    notes = [f"seed {seed} failed: {error}" for seed, error in failed.items()]
    *earlier, last = jobs[0].stages
    ours = evaluations(jobs, last)
    by_seed: dict[str, dict[int, float]] = defaultdict(dict)
    for seed, folder in ours.items():
        summary, _ = scores.read_evaluation(folder)
        for name in MEASURES:
            if summary.get(name) is not None:
                by_seed[name][seed] = summary[name]
        if not scores.is_scored(folder):
            notes.append(f"a failing service left questions of seed {seed} unscored; run this again")
    arm: Summary = {
        "runs": [str(job.folder.relative_to(out)) for job in jobs],
        "failed": failed,
        "scores": {name: {"mean": fmean(own.values()), "seeds": own} for name, own in by_seed.items()},
        "tokens_trained": mean_total(jobs, "tokens_trie"),
        "notes": notes,
    }

    baselines = {
        "against_first": {} if jobs is first else evaluations(first, first[0].last),
        "against_stage_before": evaluations(jobs, earlier[-1]) if earlier else {},
    }
    for key, theirs in baselines.items():
        arm[key] = {}
        seeds = [seed for seed in ours if seed in theirs]
        if not seeds:
            continue
        sides = [ours[seed] for seed in seeds], [theirs[seed] for seed in seeds]
        try:
            result = scores.compare(*sides, same_seeds=True)
        except UserError as error:
            notes.append(f"{key}: {error}".replace(f"{out}/", ""))
            continue
        notes += [f"{key}: {warning}" for warning in result["warnings"]]
        for name, pair in result["measures"].items():
            arm[key][name] = pair | {"seeds": seeds}
    return arm


def sweep_table(arms: list[Summary], measure: str) -> Table:
    table = [
        ["arm", measure, "by seed", "against the first arm", "could have seen", "against its stage before"]
    ]
    for arm in arms:
        mean = seeds = gain = detectable = added = "-"
        if score := arm["scores"].get(measure):
            mean = format_score(measure, score["mean"])
            seeds = " ".join(format_score(measure, value) for value in score["seeds"].values())
        if pair := arm["against_first"].get(measure):
            gain = format_difference(measure, pair)
            detectable = format_score(measure, pair["detectable"]) if pair["detectable"] else "(no spread)"
        if pair := arm["against_stage_before"].get(measure):
            added = format_difference(measure, pair)
        table.append([arm["name"], mean, seeds, gain, detectable, added])
    return table


def write_results(by_arm: Arms, metric: str, out: Path) -> None:
    """summary.json, report.html, and the leading table on the terminal."""
    first, *_ = by_arm.values()
    arms = []
    notes = []
    costs = [["arm", "trie tokens a run, in one epoch", "minutes of steps a run"]]
    charts: report.Charts = defaultdict(dict)
    for name, jobs in by_arm.items():
        arm = summarize_arm(jobs, first, out)
        arms.append({"name": name} | arm)
        notes += [f"{name}: {note}" for note in arm["notes"]]
        minutes = mean_total(jobs, "time/") / 60
        costs.append([name, report.number(arm["tokens_trained"]), report.number(minutes)])
        for key, curve in report.logged_curves(logged_rows(jobs), jobs[0].last).items():
            charts[key][name] = curve
    write_json(out / "summary.json", {"metric": metric, "arms": arms})

    table = sweep_table(arms, metric)
    others = [sweep_table(arms, name) for name in arms[0]["scores"] if name != metric]
    sections: list[dict[str, Any]] = [
        {"title": "Differences, with 95% intervals", "notes": notes, "tables": [table, costs]},
        {"title": "The last stage, as a mean of seeds", "charts": charts},
        {"title": "Other measures", "tables": others},
    ]
    report.write_page(out, sections)
    print(scores.format_table(table), *notes, f"report: {out}/report.html", sep="\n")


def main() -> None:
    args = flags.sweep()
    if args.seeds < 1:
        raise UserError("--seeds must be 1 or more")

    jobs, arms = plan(list_arms(args), args.seeds, args.out)
    check_arms(arms)
    run_jobs(jobs, args.out)
    first = next(iter(arms.values()))[0]
    reward = first.stages[first.last].reward.name
    by_reward = "retrieval_recall" if reward == "evidence" else "f1"
    write_results(arms, args.metric or by_reward, args.out)
    if any(job.error for job in jobs):
        raise UserError("some runs failed, as listed above; fix the cause, and run this again")


if __name__ == "__main__":
    run_command(main)
