"""From predictions to scores, means with intervals, tables, and paired comparisons of runs.

Nothing is generated here, so predictions may come from any system. The metrics are in rewards.py.
"""

import asyncio
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from scipy.special import stdtrit as t_quantile
from tqdm import tqdm

from nanocapo.batcher import run_async
from nanocapo.config import Budget, Role, Stages, load_stages, stage_named
from nanocapo.endpoint import Endpoint
from nanocapo.errors import PolicyFailure, ServiceError, UserError, printable, warn
from nanocapo.records import Message, Task
from nanocapo.rewards import JUDGE_PROMPT_HASH, METRICS, verdict
from nanocapo.storage import append_rows, digest, read_json, read_rows, write_json, write_rows

Row = dict[str, Any]  # a line of scores.jsonl; a measure that is absent or None is unscored
Summary = dict[str, Any]
Table = list[list[str]]  # the heading first

DIAGNOSTICS = ("retrieval_recall", "answer_retrieved", "searches", "tokens")  # given with a prediction
MEASURES = (*METRICS, "judge", *DIAGNOSTICS)
HEADLINE = ("em", "f1", "judge", "retrieval_recall")  # logged in validation, and compared with a start
EVIDENCE_RULES = 2  # raise it when a passage is matched otherwise with an answer or with labelled evidence
JUDGE_PATIENCE = 32  # failures in a row, after which a judge is taken to be down


def score_predictions(
    tasks: Sequence[Task],
    predictions: Sequence[Row],
    out: Path | None,
    judge: Role | None = None,
    setup: dict[str, Any] | None = None,
) -> Summary:
    """Score one prediction for each task. `out` gets scores.jsonl and summary.json."""
    by_id = {str(row["id"]): row for row in predictions}
    rows = []
    for task in tasks:
        if not task.answers:
            raise UserError(f"question {task.id!r} has no gold answer; add one")
        given = by_id[task.id]
        row: Row = {
            "id": task.id,
            "dataset": task.dataset,
            "question": task.question,
            "answers": task.answers,
            "prediction": given["prediction"],
            "status": given.get("status", "ok"),
        }
        if task.answers == ["; ".join(task.extra.get("masks", []))]:
            row["cloze"] = True
        if row["status"] != "void":
            row |= {name: given[name] for name in DIAGNOSTICS if name in given}
        rows.append(row | text_scores(row))
    judged_by = None
    if judge:
        run_async(add_verdicts(rows, judge, out / "verdicts.jsonl" if out else None))
        judged_by = {"model": judge.model, "prompt": JUDGE_PROMPT_HASH}
    summary = summarize(rows)
    summary.update(judged_by=judged_by, setup=setup or {})

    errors = [row["judge_error"] for row in rows if "judge_error" in row]
    if errors:
        warn(f"{len(errors)} answers have no verdict: {errors[0]}")
    if out:
        set_aside(out, ["summary.json", "scores.jsonl"])
        write_rows(out / "scores.jsonl", rows)
        write_json(out / "summary.json", summary)
        if not errors:  # the next evaluation asks afresh: the judge may have other weights by then
            (out / "verdicts.jsonl").unlink(missing_ok=True)
    return summary


def text_scores(row: Row) -> Row:
    if row["status"] == "void":
        return dict.fromkeys(METRICS)
    said = row["prediction"]
    if row.get("cloze") or "[mask]" in row["question"]:  # the first releases did not mark one
        said = said.replace(";", "; ")  # the metrics drop punctuation, which would join two spans in a word
    return {name: metric(said, row["answers"]) for name, metric in METRICS.items()}


async def add_verdicts(rows: list[Row], judge: Role, cache: Path | None) -> None:
    """Set each row's `judge` to 0, 1 or None, and its `judge_error` if the judge is why it is None."""
    endpoint = Endpoint(judge)
    known = {}
    if cache:
        known = {row["case"]: row["correct"] for row in read_rows(cache)}
    failures = 0  # since the judge last replied

    async def ask(messages: list[Message], schema: dict[str, Any] | None) -> str:
        nonlocal failures
        if failures >= JUDGE_PATIENCE:
            raise ServiceError(f"not asked, after {JUDGE_PATIENCE} failures in a row; check the judge")
        try:
            reply = await endpoint.chat(messages, schema=schema, max_tokens=judge.max_tokens or 512)
        except PolicyFailure:
            raise ServiceError("an answer does not fit the judge's context; serve a longer one") from None
        except ServiceError:
            failures += 1
            raise
        failures = 0
        return reply.text

    async def work() -> None:
        for row in queue:  # shared: each row goes to one worker
            case = row["question"], row["answers"], row["prediction"]
            key = digest(judge.url, judge.model, judge.temperature, JUDGE_PROMPT_HASH, case)
            try:
                if key not in known:
                    known[key] = await verdict(ask, *case)
                    if cache:
                        append_rows(cache, [{"case": key, "correct": known[key]}])
                row["judge"] = float(known[key])
            except ServiceError as error:
                row["judge_error"] = str(error)

    for row in rows:
        row["judge"] = None
    scored = [row for row in rows if row["status"] != "void"]
    queue = iter(tqdm(scored, desc="judge", disable=None, leave=False))
    try:
        await asyncio.gather(*(work() for _ in range(judge.concurrency)))
    finally:
        await endpoint.close()

    # Empty answers score 0 unasked. They must lose the share that the others lost, or the mean would sink.
    for group in by_dataset(scored).values():
        empty = [row for row in group if not row["prediction"].strip()]
        asked = len(group) - len(empty)
        failed = sum("judge_error" in row for row in group)
        count = round(len(empty) * failed / max(asked, 1))
        for row in empty[:count]:
            row["judge"] = None


def set_aside(out: Path, names: Sequence[str]) -> None:
    """Move what an earlier evaluation left to `out`/replaced.N, so that it is neither lost nor mixed in."""
    found = [name for name in names if (out / name).exists()]
    if not found:
        return
    number = 1
    while (aside := out / f"replaced.{number}").exists():
        number += 1
    aside.mkdir()
    for name in found:
        (out / name).rename(aside / name)
    print(f"the earlier evaluation is now in {aside}")


def is_scored(evaluation: Path) -> bool:
    """Whether it ran to its end, and no failing service left a question unscored."""
    file = evaluation / "summary.json"
    return file.exists() and not any(read_json(file)["unscored"].values())


# Means and intervals.


def margin(terms: Sequence[tuple[float, int]], probability: float = 0.975) -> float:
    """Student's t quantile times a mean's standard error. Every interval is its mean plus or minus this.

    The mean's variance is a sum of independent terms (v, f), each with f degrees of freedom. The sum has
    Satterthwaite's: (sum v)^2 / sum (v^2 / f).
    """
    variance = sum(v for v, _ in terms)
    if variance < 1e-18:  # all scored alike
        return 0.0
    freedom = variance**2 / sum(v**2 / f for v, f in terms)
    return float(t_quantile(freedom, probability) * variance**0.5)


def over_seeds_and_questions(differences: np.ndarray) -> Summary:
    """The mean of paired differences [S seeds, Q questions], its 95% interval, and the least one could see.

    Seeds and questions are crossed random effects. With the mean squares of a two-way ANOVA,

        Var(mean) = (MS_question + max(MS_seed - MS_residual, 0)) / (S Q)

    `detectable` is the true difference whose interval would be clear of 0 four times in five.
    """
    seeds, questions = differences.shape
    mean = float(differences.mean())
    by_seed = differences.mean(1)
    by_question = differences.mean(0)
    terms = []
    if questions > 1:
        terms.append((by_question.var(ddof=1) / questions, questions - 1))
    if questions > 1 and seeds > 1:
        residuals = differences - by_seed[:, None] - by_question + mean
        residual_square = (residuals**2).sum() / ((seeds - 1) * (questions - 1))
        seed_square = questions * by_seed.var(ddof=1)
        excess = max(seed_square - residual_square, 0)
        terms.append((excess / differences.size, seeds - 1))
    reach = margin(terms)
    interval = [mean - reach, mean + reach]
    detectable = reach + margin(terms, 0.8)
    return {"difference": mean, "interval": interval, "detectable": detectable}


def by_dataset(rows: list[Row]) -> dict[str, list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[row["dataset"]].append(row)
    return groups


def summarize(rows: list[Row]) -> Summary:
    """Means and intervals over all questions, for each data set, and with data sets weighted equally."""
    groups = by_dataset(rows)
    summary = averages([rows])
    summary["datasets"] = {name: averages([groups[name]]) for name in sorted(groups)}
    summary["macro"] = averages(list(groups.values()))
    return summary


def averages(groups: list[list[Row]]) -> Summary:
    rows = list(itertools.chain(*groups))
    summary: Summary = {"n": len(rows)}
    intervals = {}
    for name in MEASURES:
        if any(name in row for row in rows):
            summary[name], intervals[name] = mean_and_interval(groups, name)
    statuses = Counter(sorted(row["status"] for row in rows))
    unjudged = sum("judge_error" in row for row in rows)
    unscored = {"void": statuses["void"], "judge": unjudged}
    summary.update(intervals=intervals, statuses=dict(statuses), unscored=unscored)
    return summary


def mean_and_interval(groups: list[list[Row]], measure: str) -> tuple[float | None, list[float] | None]:
    """The mean of the groups' means."""
    means = []
    terms = []
    for group in groups:
        values = [row[measure] for row in group if row.get(measure) is not None]
        count = len(values)
        # A diagnostic may be null for want of labels, which is no loss.
        kept = count if measure == "judge" else sum(row["status"] != "void" for row in group)
        if 2 * kept < len(group):  # past a half, an outage would have chosen the questions
            return None, None
        if count:
            means.append(fmean(values))
        if count > 1:
            terms.append((np.var(values, ddof=1) / count, count - 1))
    if not means:
        return None, None
    mean = fmean(means)
    reach = margin(terms) / len(means)
    most = np.inf if measure in ("searches", "tokens") else 1.0
    return mean, [max(mean - reach, 0.0), min(mean + reach, most)]


# Stored evaluations, and comparisons of them.


def find_evaluations(folder: Path) -> dict[str, Path]:
    """By name: an evaluation's folder, a stage's, or those of a run's stages in order, scored or not."""
    for candidate in (folder, folder / "eval"):
        if (candidate / "scores.jsonl").is_file():
            return {str(folder): candidate}
    if not any(folder.glob("*/eval/summary.json")):
        raise UserError(f"{folder} holds no summary.json; name an eval, stage or run folder that was scored")
    stages = [folder / name for name in load_stages(folder / "config.yaml")]
    return {str(stage): stage / "eval" for stage in stages}


def start_evaluation(stage: Path, stages: Stages) -> Path:
    """The folder with the scores of a stage's starting model: the stage before's, if that was run alike."""
    config = stages[stage.name]
    earlier = stage_named(config.model) or ""
    scored = stage.parent / earlier / "eval/summary.json"
    if earlier in stages and scored.exists():
        task = {"data", "retriever", "harness", "budget", "roles", "template", "precision"}
        is_alike = stages[earlier].model_dump(include=task) == config.model_dump(include=task)
        # A frozen role has its own stage's starting weights, and their change is not this stage's doing.
        if is_alike and not read_json(scored)["setup"].get("frozen_roles", True):
            return scored.parent
    return stage / "eval-start"


def read_evaluation(folder: Path) -> tuple[Summary, dict[str, Row]]:
    """Its summary, and its rows by question id, with its predictions scored by today's metrics."""
    if not (folder / "summary.json").is_file():
        raise UserError(f"{folder} has not been scored; finish it, or name an earlier stage")
    summary = read_json(folder / "summary.json")
    rows = [row | text_scores(row) for row in read_rows(folder / "scores.jsonl")]
    return summary | summarize(rows), {row["id"]: row for row in rows}


def unlike_measures(summaries: Iterable[Summary]) -> list[str]:
    """Those that releases took by different rules. They were measured on passages, and cannot be redone."""
    setups = [summary["setup"] for summary in summaries]
    rules = {setup.get("evidence_rules") for setup in setups if "harness" in setup}
    return ["retrieval_recall", "answer_retrieved"] if len(rules) > 1 else []


def compare(dirs: Sequence[Path], against: Sequence[Path], same_seeds: bool = False) -> Summary:
    """`dirs` minus `against`, on the questions that every run scored. Each side's folders are seeds.

    With `same_seeds` the sides' folders are paired too, and an interval covers the choice of seeds.
    """
    folders: list[Path] = []
    for run in (*dirs, *against):
        *_, last = find_evaluations(run).values()
        if last.resolve() in map(Path.resolve, folders):
            raise UserError(f"{last} is named twice; name each run once, on one side")
        folders.append(last)
    summaries, runs = zip(*map(read_evaluation, folders))
    asked = []
    for folder, rows in zip(folders, runs):
        asked.append({id: (row["question"], row["answers"]) for id, row in rows.items()})
        if asked[-1] != asked[0]:
            raise UserError(f"{folders[0]} and {folder} had different questions; give both the same data")
    if differ(summary["judged_by"] for summary in summaries):
        raise UserError("the runs had different judges, or judges' prompts; score them with one")

    warnings = []
    setups = [summary["setup"] for summary in summaries]
    used = {
        "retriever": [setup.get("retriever", "unknown") for setup in setups],  # None if it never searched
        "budget": [Budget().model_dump() | setup.get("budget", {}) for setup in setups],
        "temperature": [setup.get("temperature", 0.0) for setup in setups],
    }
    for key, settings in used.items():
        if differ(settings):
            warnings.append(f"the runs differ in {key}, so the difference is not the policy's alone")
    size = len(dirs)
    for side in (folders[:size], folders[size:]):
        if len(side) > 1 and differ(map(run_settings, side)):
            warnings.append("the runs of one side are averaged as seeds, but their configs differ by more")

    measures = {}
    for name in MEASURES:
        if any(summary.get(name) is None for summary in summaries):
            continue
        if name in unlike_measures(summaries):
            warnings.append(f"{name} is left out: its rule has changed, so evaluate the older runs again")
            continue
        values = np.array([[rows[id].get(name) for id in runs[0]] for rows in runs], float)
        in_all = ~np.isnan(values).any(0)
        if in_all.any():
            ours, theirs = np.split(values[:, in_all], [size])  # [seeds, questions] each
            means = [ours.mean(1).tolist(), theirs.mean(1).tolist()]
            differences = ours - theirs if same_seeds else (ours.mean(0) - theirs.mean(0))[None]
            measures[name] = over_seeds_and_questions(differences)
            measures[name].update(questions=ours.shape[1], means=means)
    if not measures:
        raise UserError("too few questions were scored in every run; evaluate those with void episodes again")
    return {"measures": measures, "warnings": warnings}


def differ(settings: Iterable[Any]) -> bool:
    """None agrees with anything."""
    known = [setting for setting in settings if setting is not None]
    return any(setting != known[0] for setting in known)


def run_settings(evaluation: Path) -> list[dict[str, Any]] | None:
    """Those of the run that it lies in, if any, apart from the seed."""
    file = evaluation.parent.parent / "config.yaml"
    if not file.is_file():
        return None
    return [config.model_dump(exclude={"seed", "out"}) for config in load_stages(file).values()]


# Tables. The terminal and the reports show the same ones.


def format_table(table: Table) -> str:
    widths = [max(map(len, column)) for column in zip(*table)]
    lines = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in table]
    return printable("\n".join(lines))


def format_score(measure: str, mean: float, interval: Sequence[float] = (), sign: str = "") -> str:
    digits = {"tokens": 0, "searches": 2}.get(measure, 3)
    text, *ends = (f"{value:{sign}.{digits}f}" for value in (mean, *interval))
    return f"{text} [{', '.join(ends)}]" if ends else text


def format_difference(measure: str, pair: Summary) -> str:
    return format_score(measure, pair["difference"], pair["interval"], "+")


def score_table(summaries: dict[str, Summary]) -> Table:
    """A line for each summary; under it, its `changes` if it has any, and its data sets if it has several."""
    entries = []
    for name, summary in summaries.items():
        entries.append((name, summary))
        if len(summary["datasets"]) > 1:
            for dataset, part in summary["datasets"].items():
                entries.append((f"  {dataset}", part))
            entries.append(("  macro average", summary["macro"]))
    measures = [name for name in MEASURES if any(name in part for _, part in entries)]

    table = [["", "n", *measures, "failed", ""]]
    for name, part in entries:
        line = [name, str(part["n"])]
        for measure in measures:
            mean = part.get(measure)
            # Every interval would not fit a terminal.
            interval = part["intervals"].get(measure) if measure in ("em", "f1", "judge") else ()
            line.append("-" if mean is None else format_score(measure, mean, interval))
        failed = sum(count for status, count in part["statuses"].items() if status not in ("ok", "void"))
        line.append(f"{failed / part['n']:.0%}")  # ended by the policy, with no answer
        unscored = [f"{count} unscored ({cause})" for cause, count in part["unscored"].items() if count]
        line.append(", ".join(unscored))
        table.append(line)
        if changes := part.get("changes"):
            cells = {key: format_difference(key, changes[key]) for key in HEADLINE if key in changes}
            table.append(["  change", "", *(cells.get(measure, "") for measure in measures), "", ""])
    return table


def format_runs(runs: Sequence[Path]) -> str:
    """A table of every evaluation in these folders."""
    summaries = {}
    for run in runs:
        for name, folder in find_evaluations(run).items():
            if (folder / "summary.json").is_file():
                summaries[name], _ = read_evaluation(folder)
    text = format_table(score_table(summaries))
    for name in unlike_measures(summaries.values()):
        text += f"\nnote: two releases took {name} by different rules, which do not compare"
    return text


def format_comparison(dirs: Sequence[Path], against: Sequence[Path]) -> str:
    result = compare(dirs, against)
    table = [["", "pairs", "--compare", "--against", "the difference, and its 95% interval"]]
    for name, pair in result["measures"].items():
        line = [name, str(pair["questions"])]
        for seeds in pair["means"]:
            cell = format_score(name, fmean(seeds))
            if len(seeds) > 1:
                low = format_score(name, min(seeds))
                high = format_score(name, max(seeds))
                cell += f" ({low} to {high})"
            line.append(cell)
        table.append([*line, format_difference(name, pair)])
    return "\nwarning: ".join([format_table(table), *result["warnings"]])
