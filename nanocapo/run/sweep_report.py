"""A sweep's summary.json and report.html. The summary holds no time or path of the machine, so it repeats."""

import base64
import io
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import jinja2
import numpy as np
from matplotlib.figure import Figure

from nanocapo.errors import UserError, printable
from nanocapo.run import scores as summaries
from nanocapo.run.jobs import Job
from nanocapo.run.scores import over_seeds_and_questions
from nanocapo.storage import read_json, read_rows, write_json, write_text

_Summary = dict[str, Any]


@dataclass
class Arm:
    name: str
    runs: list[Job]  # by seed

    @property
    def stages(self) -> list[str]:
        return list(self.runs[0].stages)

    def evaluations(self, stage: str) -> dict[int, Path]:
        """By seed, of the runs that finished."""
        folders = {seed: job.folder / stage / "eval" for seed, job in enumerate(self.runs) if not job.error}
        return {seed: folder for seed, folder in folders.items() if (folder / "summary.json").exists()}

    def metrics(self) -> list[list[dict[str, Any]]]:
        """[run][step], of the runs that finished."""
        return [read_rows(job.folder / "metrics.jsonl") for job in self.runs if not job.error]


def summarize_sweep(arms: Sequence[Arm], metric: str, out: Path) -> _Summary:
    control = arms[0].evaluations(arms[0].stages[-1])
    results = []
    for arm in arms:
        final = arm.evaluations(arm.stages[-1])
        result: _Summary = {
            "name": arm.name,
            "runs": [str(job.folder.relative_to(out)) for job in arm.runs],
            "failed": {seed: job.error for seed, job in enumerate(arm.runs) if job.error},
            "scores": _scores(final),
            "against_first": {},
            "against_stage_before": {},
            "tokens_trained": _mean_total(arm, "tokens_trie"),
            "notes": _gaps(final),
        }
        others = {}
        if arm is not arms[0]:
            others["against_first"] = control
        if len(arm.stages) > 1 and _same_test(arm):
            others["against_stage_before"] = arm.evaluations(arm.stages[-2])
        for key, other in others.items():
            try:
                result[key], warnings = paired_differences(final, other)
            except UserError as error:
                warnings = [str(error).replace(f"{out}/", "")]
            result["notes"] += [f"{key.replace('_', ' ')}: {warning}" for warning in warnings]
        results.append(result)
    return {"metric": metric, "arms": results}


def _gaps(evaluations: dict[int, Path]) -> list[str]:
    notes = []
    if len(evaluations) == 1:
        notes.append("it has one seed, so its intervals are over questions alone")
    for seed, folder in evaluations.items():
        if lost := sum(_read_summary(folder)["unscored"].values()):
            notes.append(f"a failing service left {lost} questions of seed {seed} unscored; run this again")
    return notes


def _read_summary(evaluation: Path) -> _Summary:
    return read_json(evaluation / "summary.json")


def _same_test(arm: Arm) -> bool:
    *_, before, last = arm.runs[0].stages.values()
    ignored = set() if last.data.split.test else {"train", "valid"}  # a split draws its test from `train`
    same_data = before.data.model_dump(exclude=ignored) == last.data.model_dump(exclude=ignored)
    return same_data and before.roles.get("judge") == last.roles.get("judge")


def _scores(evaluations: dict[int, Path]) -> _Summary:
    by_measure: dict[str, dict[int, float]] = defaultdict(dict)
    for seed, folder in evaluations.items():
        summary = _read_summary(folder)
        for name in summaries.MEASURES:
            if summary.get(name) is not None:
                by_measure[name][seed] = summary[name]
    return {name: {"mean": fmean(seeds.values()), "seeds": seeds} for name, seeds in by_measure.items()}


def paired_differences(ours: dict[int, Path], theirs: dict[int, Path]) -> tuple[_Summary, list[str]]:
    """For each measure, over the seeds that both have and the questions that every run scored."""
    seeds = [seed for seed in ours if seed in theirs]
    if not seeds:
        return {}, []
    folders = [ours[seed] for seed in seeds] + [theirs[seed] for seed in seeds]
    comparison = summaries.compare(folders[: len(seeds)], folders[len(seeds) :])  # it refuses a mismatch
    runs = []
    for folder in folders:
        runs.append({row["id"]: row for row in read_rows(folder / "scores.jsonl")})
    measures = {}
    for name in comparison["measures"]:
        if any(_read_summary(folder).get(name) is None for folder in folders):
            continue  # an outage took most of a run's questions, and would have chosen the rest
        values = summaries._paired_scores(runs, name)
        differences = values[: len(seeds)] - values[len(seeds) :]
        measures[name] = over_seeds_and_questions(differences) | {
            "seeds": seeds,
            "questions": values.shape[1],
        }
    warnings = comparison["warnings"]
    if len(seeds) < max(len(ours), len(theirs)):
        warnings.append(f"only the seeds {seeds} finished on both sides, and are compared")
    return measures, warnings


def _mean_total(arm: Arm, prefix: str) -> float | None:
    """A run's sum of the metrics whose names start so, shared stages included."""
    totals = []
    for rows in arm.metrics():
        totals.append(sum(value for row in rows for key, value in row.items() if key.startswith(prefix)))
    return fmean(totals) if totals else None


def _table(summary: _Summary, measure: str) -> list[list[str]]:
    heading = [
        "arm",
        measure,
        "by seed",
        "against the first arm",
        "could have seen",
        "against its stage before",
    ]
    lines = [heading]
    for arm in summary["arms"]:
        score = arm["scores"].get(measure)
        first = arm["against_first"].get(measure)
        lines.append(
            [
                printable(arm["name"]),
                f"{score['mean']:.3f}" if score else "-",
                " ".join(f"{value:.3f}" for value in score["seeds"].values()) if score else "-",
                with_interval(first),
                f"{first['detectable']:.3f}" if first and first["detectable"] else "-",
                with_interval(arm["against_stage_before"].get(measure)),
            ]
        )
    return lines


def with_interval(pair: _Summary | None) -> str:
    if not pair:
        return "-"
    interval = "[{:+.3f}, {:+.3f}]".format(*pair["interval"]) if pair["interval"] else "(no spread)"
    return f"{pair['difference']:+.3f} {interval}"


def _remarks(summary: _Summary) -> list[str]:
    remarks = []
    scored = {name for arm in summary["arms"] for name in arm["scores"]}
    if scored and summary["metric"] not in scored:
        remarks.append(
            f"no arm has {summary['metric']}; pass --metric with one of {', '.join(sorted(scored))}"
        )
    for arm in summary["arms"]:
        remarks += [f"{arm['name']}: seed {seed} failed: {error}" for seed, error in arm["failed"].items()]
        remarks += [f"{arm['name']}: {note}" for note in arm["notes"]]
    return list(map(printable, remarks))


def format_sweep(summary: _Summary) -> str:
    return "\n".join([summaries._align(_table(summary, summary["metric"])), *_remarks(summary)])


def write_sweep(summary: _Summary, arms: Sequence[Arm], out: Path) -> None:
    write_json(out / "summary.json", summary)
    scored = {name for arm in summary["arms"] for name in arm["scores"]}
    others = [name for name in summaries.MEASURES if name in scored - {summary["metric"]}]
    costs = [["arm", "trie tokens a run, in one epoch", "minutes of steps a run"]]
    for arm, result in zip(arms, summary["arms"]):
        if (seconds := _mean_total(arm, "time/")) is not None:
            costs.append([arm.name, f"{result['tokens_trained']:,.0f}", f"{seconds / 60:.1f}"])

    templates = jinja2.Environment(loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True)
    page = templates.get_template("sweep.html.jinja").render(
        name=out.resolve().name,
        arms=summary["arms"],
        remarks=_remarks(summary),
        table=_table(summary, summary["metric"]),
        other_tables=[_table(summary, name) for name in others],
        costs=costs,
        picture=_picture(summary, arms),
    )
    write_text(out / "report.html", page)


def _picture(summary: _Summary, arms: Sequence[Arm]) -> str:
    """Arms go by colour and number, as a name may be too long for a legend."""
    figure = Figure(figsize=(11, 3.2), layout="constrained")
    curves, scores, differences = figure.subplots(1, 3, width_ratios=[2, 1, 1])
    metric = summary["metric"]
    for row, (arm, result) in enumerate(zip(arms, summary["arms"])):
        colour = f"C{row}"
        steps, rewards = _smoothed_rewards(arm)
        if steps:
            curves.plot(steps, rewards.mean(1), color=colour, label=f"arm {row + 1}")
            curves.fill_between(steps, rewards.min(1), rewards.max(1), color=colour, alpha=0.18, linewidth=0)
        if score := result["scores"].get(metric):
            seeds = list(score["seeds"].values())
            scores.plot(seeds, [row] * len(seeds), "o", color=colour, alpha=0.6)
        if pair := result["against_first"].get(metric):
            differences.plot(pair["interval"] or [pair["difference"]] * 2, [row, row], color=colour)
            differences.plot(pair["difference"], row, "o", color=colour)

    curves.set(xlabel="step of the last stage", title="reward: mean and range of seeds")
    curves.locator_params(axis="x", integer=True)
    if curves.lines:
        curves.legend(frameon=False)
    scores.set(xlabel=metric, title="test score, a dot a seed")
    differences.set(xlabel="with its 95% interval", title="difference from arm 1")
    differences.axvline(0, color="grey", linewidth=1)
    for axes in (scores, differences):
        labels = [f"arm {row + 1}" for row in range(len(arms))]
        axes.set(yticks=range(len(arms)), yticklabels=labels, ylim=(len(arms) - 0.5, -0.5))
        axes.locator_params(axis="x", nbins=4)
    image = io.BytesIO()
    figure.savefig(image, format="svg", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(image.getvalue()).decode()}"


def _smoothed_rewards(arm: Arm) -> tuple[list[int], np.ndarray]:
    """Steps, and [step, seed]: the mean over the last tenth of a stage's length."""
    by_step = defaultdict(list)
    runs = arm.metrics()
    for rows in runs:
        for row in rows:
            if row["stage"] == arm.stages[-1] and "reward" in row:
                by_step[row["step"]].append(row["reward"])
    steps = sorted(step for step, rewards in by_step.items() if len(rewards) == len(runs))
    rewards = np.array([by_step[step] for step in steps])
    window = max(len(steps) // 10, 1)
    smoothed = [rewards[end - window : end].mean(0) for end in range(window, len(steps) + 1)]
    return steps[window - 1 :], np.array(smoothed)
