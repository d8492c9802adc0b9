"""From predictions to scores, means with intervals, tables, and paired comparisons of runs.

Nothing is generated here, so predictions may come from any system. The metrics are in rewards.py.
"""

import asyncio
import itertools
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import stdtrit as t_quantile
from tqdm import tqdm

from nanocapo.batcher import run_async
from nanocapo.config import Budget, Role, load_stages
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
EVIDENCE_RULES = 2  # raise it when a passage is matched otherwise with an answer or with labelled evidence
JUDGE_PATIENCE = 32  # failures in a row, after which a judge is taken to be down
NOT_THE_EXPERIMENT = {"seed", "out", "device", "cuda_graphs", "memory", "eval", "checkpoints", "wandb"}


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
        }
        row |= {"prediction": given["prediction"], "status": given.get("status", "ok")}
        if task.answers == ["; ".join(task.extra.get("masks", []))]:
            row["cloze"] = True
        if row["status"] != "void":
            row |= {name: given[name] for name in DIAGNOSTICS if name in given}
        rows.append(row | text_scores(row))
    if judge:
        run_async(add_verdicts(rows, judge, out / "verdicts.jsonl" if out else None))
    judged_by = {"model": judge.model, "prompt": JUDGE_PROMPT_HASH} if judge else None
    summary: Summary = summarize(rows) | {"judged_by": judged_by, "setup": setup or {}}

    if void := summary["unscored"]["void"]:
        warn(f"{void} of {len(rows)} questions are unscored, because a service failed in their episodes")
    errors = [row["judge_error"] for row in rows if "judge_error" in row]
    if errors:
        warn(f"{len(errors)} of {len(rows)} answers have no verdict: {errors[0]}")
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
    known = {row["case"]: row["correct"] for row in read_rows(cache)} if cache else {}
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
        if failed := sum("judge_error" in row for row in group):
            share = failed / (len(group) - len(empty))
            for row in empty[: round(share * len(empty))]:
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
        terms.append((max(seed_square - residual_square, 0) / differences.size, seeds - 1))
    reach = margin(terms)
    detectable = reach + margin(terms, 0.8)
    return {"difference": mean, "interval": [mean - reach, mean + reach], "detectable": detectable}


def by_dataset(rows: list[Row]) -> dict[str, list[Row]]:
    names = sorted({row["dataset"] for row in rows})
    return {name: [row for row in rows if row["dataset"] == name] for name in names}


def summarize(rows: list[Row]) -> Summary:
    """Means and intervals over all questions, for each data set, and with data sets weighted equally."""
    groups = by_dataset(rows)
    datasets = {name: averages([group]) for name, group in groups.items()}
    return averages([rows]) | {"datasets": datasets, "macro": averages(list(groups.values()))}


def averages(groups: list[list[Row]]) -> Summary:
    """For each measure, the mean of the groups' means."""
    rows = list(itertools.chain(*groups))
    means: Summary = {name: None for name in MEASURES if any(name in row for row in rows)}
    intervals = dict(means)
    for name in means:
        scored = [[row[name] for row in group if row.get(name) is not None] for group in groups]
        scored = [values for values in scored if values]
        if not scored or any(is_mostly_lost(group, name) for group in groups):
            continue
        mean = means[name] = float(np.mean([np.mean(values) for values in scored]))
        terms = []
        for values in scored:
            if len(values) > 1:
                terms.append((float(np.var(values, ddof=1)) / len(values), len(values) - 1))
        reach = margin(terms) / len(scored)
        most = np.inf if name in ("searches", "tokens") else 1.0
        intervals[name] = [max(mean - reach, 0.0), min(mean + reach, most)]
    statuses = Counter(sorted(row["status"] for row in rows))
    unscored = {"void": statuses["void"], "judge": sum("judge_error" in row for row in rows)}
    return {"n": len(rows), **means, "intervals": intervals, "statuses": dict(statuses), "unscored": unscored}


def is_mostly_lost(rows: list[Row], measure: str) -> bool:
    """Past a half, an outage would have chosen the questions."""
    if measure == "judge":
        return 2 * sum(row["judge"] is None for row in rows) > len(rows)
    return 2 * sum(row["status"] == "void" for row in rows) > len(rows)


# Stored evaluations, and comparisons of them.


def find_evaluations(folder: Path) -> dict[str, Path]:
    """By name: an evaluation's folder, a stage's, or those of a run's stages in order, scored or not."""
    for candidate in (folder, folder / "eval"):
        if (candidate / "summary.json").is_file() and (candidate / "scores.jsonl").is_file():
            return {str(folder): candidate}
    if not (folder / "config.yaml").is_file() or not any(folder.glob("*/eval/summary.json")):
        raise UserError(f"{folder} holds no summary.json; name an eval, stage or run folder that was scored")
    return {str(folder / name): folder / name / "eval" for name in load_stages(folder / "config.yaml")}


def read_evaluation(folder: Path) -> tuple[Summary, dict[str, Row]]:
    """Its summary, and its rows by question id, with its predictions scored by today's metrics."""
    if not (folder / "summary.json").is_file():
        raise UserError(f"stage {folder.parent} has not been scored; finish it, or name an earlier stage")
    summary = read_json(folder / "summary.json")
    rows = read_rows(folder / "scores.jsonl")
    if len(rows) != summary["n"]:
        raise UserError(f"{folder / 'scores.jsonl'} is missing or incomplete; score the run again")
    rows = [row | text_scores(row) for row in rows]
    return summary | summarize(rows), {row["id"]: row for row in rows}


def unlike_measures(summaries: Sequence[Summary]) -> list[str]:
    """Those that releases took by different rules. They were measured on passages, and cannot be redone."""
    rules = {summary["setup"].get("evidence_rules") for summary in summaries if "harness" in summary["setup"]}
    return ["retrieval_recall", "answer_retrieved"] if len(rules) > 1 else []


def compare(dirs: Sequence[Path], against: Sequence[Path], same_seeds: bool = False) -> Summary:
    """`dirs` minus `against`, on the questions that every run scored. Each side's folders are seeds.

    With `same_seeds` the sides' folders are paired too, and an interval covers the choice of seeds.
    """
    folders = [list(find_evaluations(Path(folder)).values())[-1] for folder in (*dirs, *against)]
    summaries, runs = zip(*map(read_evaluation, folders))
    questions = [{id: (row["question"], row["answers"]) for id, row in run.items()} for run in runs]
    for folder, asked in zip(folders, questions):
        if sum(map(folder.samefile, folders)) > 1:
            raise UserError(f"{folder} is named twice; name each run once, on one side")
        if asked != questions[0]:
            raise UserError(
                f"{folders[0]} and {folder} were scored on different questions; "
                "evaluate both with the same data.test, data.sample and data.seed"
            )
    judges = {"{model} (prompt {prompt})".format(**s["judged_by"]) for s in summaries if s["judged_by"]}
    if len(judges) > 1:
        raise UserError(f"the runs had different judges, {' and '.join(sorted(judges))}; score them with one")

    warnings = []
    setups = [summary["setup"] for summary in summaries]
    used = {
        "retriever": [setup.get("retriever", "unknown") for setup in setups],  # None if it never searched
        "budget": [Budget().model_dump() | setup.get("budget", {}) for setup in setups],
        "temperature": [str(setup.get("temperature", 0.0)) for setup in setups],
    }
    for key, settings in used.items():
        if len({digest(setting) for setting in settings if setting}) > 1:
            warnings.append(f"the runs differ in {key}, so the difference is not the policy's alone")
    for side in (folders[: len(dirs)], folders[len(dirs) :]):
        if keys := differing_settings(side):
            warnings.append(
                f"the runs of one side are averaged as seeds, but differ in {', '.join(keys[:3])}"
            )

    measures = {}
    for name in MEASURES:
        values = np.array([[run[id].get(name) for id in runs[0]] for run in runs], float)
        values = values[:, ~np.isnan(values).any(0)]  # [runs, questions]
        has_mean = [summary.get(name) is not None for summary in summaries]
        if name in unlike_measures(summaries):
            warnings.append(f"{name} is left out: its rule has changed, so evaluate the older runs again")
        elif values.size and all(has_mean):
            ours, theirs = np.split(values, [len(dirs)])
            differences = ours - theirs if same_seeds else (ours.mean(0) - theirs.mean(0))[None]
            measures[name] = over_seeds_and_questions(differences) | {
                "n": values.shape[1],
                "seeds": ours.mean(1).tolist(),
                "against_seeds": theirs.mean(1).tolist(),
            }
        elif any(has_mean):
            warnings.append(f"{name} is left out: a run lacks it, or lost most questions to an outage")
    if not measures:
        raise UserError("too few questions were scored in every run; evaluate those with void episodes again")
    return {"measures": measures, "warnings": warnings}


def differing_settings(evaluations: list[Path]) -> list[str]:
    """Apart from the seed, among the stages that led to these evaluations."""
    runs = []
    for folder in evaluations:
        file = folder.parent.parent / "config.yaml"
        if len(evaluations) > 1 and file.is_file():
            settings = {}
            for name, config in load_stages(file).items():
                for key, value in config.model_dump(exclude=NOT_THE_EXPERIMENT).items():
                    settings[f"stages.{name}.{key}"] = value
                if name == folder.parent.name:
                    break
            runs.append(settings)
    keys = dict.fromkeys(itertools.chain(*runs))
    return [key for key in keys if any(run.get(key) != runs[0].get(key) for run in runs)]


# Tables. The terminal and the reports show the same ones.


def format_table(table: Table) -> str:
    table = [list(map(printable, line)) for line in table]
    widths = [max(map(len, column)) for column in zip(*table)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in table)


def format_score(measure: str, mean: float, interval: Sequence[float] = (), sign: str = "") -> str:
    digits = {"tokens": 0, "searches": 2}.get(measure, 3)
    text, *ends = (f"{value:{sign}.{digits}f}" for value in (mean, *interval))
    return f"{text} [{', '.join(ends)}]" if ends else text


def score_table(summaries: dict[str, Summary]) -> Table:
    """A line for each summary, and under it one for each of its data sets if it has several."""
    entries = []
    for name, summary in summaries.items():
        entries.append((name, summary))
        if len(summary["datasets"]) > 1:
            entries += [
                (f"  {dataset or '(unnamed)'}", part) for dataset, part in summary["datasets"].items()
            ]
            entries.append(("  macro average", summary["macro"]))
    measures = [name for name in MEASURES if any(part.get(name) is not None for _, part in entries)]

    table = [["", "n", *measures, "unscored"]]
    for name, part in entries:
        line = [name, str(part["n"])]
        for measure in measures:
            # Every interval would not fit a terminal.
            interval = part["intervals"].get(measure) if measure in ("em", "f1", "judge") else ()
            line.append("-" if part.get(measure) is None else format_score(measure, part[measure], interval))
        unscored = [f"{count} {cause}" for cause, count in part["unscored"].items() if count]
        table.append([*line, ", ".join(unscored) or "0"])
    return table


def format_runs(runs: Sequence[Path | str]) -> str:
    """A table of every evaluation in these folders."""
    summaries = {}
    question_sets = set()
    for run in runs:
        for name, folder in find_evaluations(Path(run)).items():
            if (folder / "summary.json").is_file():
                summaries[name], rows = read_evaluation(folder)
                question_sets.add(frozenset(row["question"] for row in rows.values()))
    lines = [format_table(score_table(summaries))]
    if len(question_sets) > 1:
        lines.append("note: these were not all scored on the same questions")
    if unlike := unlike_measures(list(summaries.values())):
        lines.append(f"note: {' and '.join(unlike)} were taken by two releases' rules, and do not compare")
    return "\n".join(lines)


def format_comparison(dirs: Sequence[Path], against: Sequence[Path]) -> str:
    result = compare(dirs, against)
    table = [["", "pairs", "A", "B", "A - B, and its 95% interval"]]
    for name, pair in result["measures"].items():
        line = [name, str(pair["n"])]
        for seeds in (pair["seeds"], pair["against_seeds"]):
            spread = f" ({format_score(name, min(seeds))} to {format_score(name, max(seeds))})"
            line.append(format_score(name, np.mean(seeds)) + (spread if len(seeds) > 1 else ""))
        table.append([*line, format_score(name, pair["difference"], pair["interval"], "+")])
    heading = [f"A: {', '.join(map(str, dirs))}", f"B: {', '.join(map(str, against))}"]
    return "\n".join([*heading, format_table(table), *(f"warning: {text}" for text in result["warnings"])])
