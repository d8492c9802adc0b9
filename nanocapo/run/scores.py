"""From per-question scores to means with intervals, tables, and paired comparisons of runs."""

from collections import Counter
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from scipy.special import stdtrit as t_quantile

from nanocapo.config import Budget, load_stages
from nanocapo.errors import UserError, printable
from nanocapo.storage import digest, read_json, read_rows

_POWER = 0.8


def over_seeds_and_questions(differences: np.ndarray) -> dict[str, Any]:
    """The mean of paired differences [S seeds, Q questions], its 95% interval, and the least one could see.

    Seeds and questions are crossed random effects. With the mean squares of a two-way ANOVA,

        Var(mean) = (MS_question + max(MS_seed - MS_residual, 0)) / (S Q)

    and the t quantile has Satterthwaite's degrees of freedom. `detectable` is the true difference whose
    interval would be clear of 0 four times in five. One seed says nothing about seeds: its term is 0.
    """
    seeds, questions = differences.shape
    mean = float(differences.mean())
    if questions < 2:
        return {"difference": mean, "interval": None, "detectable": None}
    by_seed = differences.mean(1) - mean
    by_question = differences.mean(0) - mean
    question_term = seeds * (by_question**2).sum() / (questions - 1)
    seed_term = 0.0
    if seeds > 1:
        residuals = differences - mean - by_seed[:, None] - by_question
        residual_square = (residuals**2).sum() / ((seeds - 1) * (questions - 1))
        seed_square = questions * (by_seed**2).sum() / (seeds - 1)
        seed_term = max(seed_square - residual_square, 0.0)

    total = question_term + seed_term
    if total < 1e-18:  # every pair differs alike, so there is no spread to judge by
        return {"difference": mean, "interval": None, "detectable": None}
    freedom = total**2 / (question_term**2 / (questions - 1) + seed_term**2 / max(seeds - 1, 1))
    error = np.sqrt(total / (seeds * questions))
    reach = float(t_quantile(freedom, 0.975) * error)
    detectable = reach + float(t_quantile(freedom, _POWER) * error)
    return {"difference": mean, "interval": [mean - reach, mean + reach], "detectable": detectable}


Row = dict[str, Any]  # a line of scores.jsonl; a measure that is absent or None is unscored
Summary = dict[str, Any]

SCORES = ("em", "f1", "recall", "span", "judge")
DIAGNOSTICS = ("retrieval_recall", "answer_retrieved", "searches", "tokens")
MEASURES = SCORES + DIAGNOSTICS
_RESAMPLES = 2000
_NOT_THE_EXPERIMENT = {"seed", "out", "device", "cuda_graphs", "memory", "eval", "checkpoints", "wandb"}


def bootstrap(*groups: Sequence[float]) -> list[float]:
    """The 95% percentile interval of the mean of the groups' means, each group resampled on its own."""
    generator = np.random.default_rng(0)
    means = []
    for group in groups:
        values = np.sort(group)  # so that the order of the questions does not matter
        blocks = [generator.choice(values, (100, len(values))).mean(1) for _ in range(_RESAMPLES // 100)]
        means.append(np.concatenate(blocks))
    return np.percentile(np.mean(means, axis=0), [2.5, 97.5]).tolist()


def summarize(rows: list[Row]) -> Summary:
    """Means and intervals over all questions, for each data set, and with data sets weighted equally."""
    measures = [name for name in MEASURES if any(name in row for row in rows)]
    datasets: dict[str, list[Row]] = {}
    for row in rows:
        datasets.setdefault(row["dataset"], []).append(row)
    datasets = dict(sorted(datasets.items()))
    return {
        **_averages([rows], measures),
        "datasets": {name: _averages([group], measures) for name, group in datasets.items()},
        "macro": _averages(list(datasets.values()), measures),
    }


def _averages(groups: list[list[Row]], measures: list[str]) -> Summary:
    rows = list(chain(*groups))
    statuses = Counter(row["status"] for row in rows)
    unscored = {"void": statuses["void"], "judge": sum("judge_error" in row for row in rows)}
    means: dict[str, float | None] = dict.fromkeys(measures)
    intervals: dict[str, list[float] | None] = dict.fromkeys(measures)
    for name in measures:
        scored = []
        for group in groups:
            if values := [row[name] for row in group if row.get(name) is not None]:
                scored.append(values)
        if scored and not any(_mostly_lost(group, name) for group in groups):
            means[name] = float(np.mean([np.mean(values) for values in scored]))
            intervals[name] = bootstrap(*scored)
    return {
        "n": len(rows),
        **means,
        "intervals": intervals,
        "statuses": dict(sorted(statuses.items())),
        "unscored": unscored,
    }


def _mostly_lost(rows: list[Row], measure: str) -> bool:
    """Past a half, an outage would have chosen the questions."""
    lost = 0
    for row in rows:
        # Beside failed verdicts, a like share of the empty answers has none.
        has_no_verdict = measure == "judge" and row.get("judge", 0) is None
        if row["status"] == "void" or has_no_verdict:
            lost += 1
    return 2 * lost > len(rows)


def format_table(summaries: dict[str, Summary]) -> str:
    """A line for each summary, and under it one for each of its data sets if it has several."""
    entries = []
    for name, summary in summaries.items():
        entries.append((name, summary))
        if len(summary["datasets"]) > 1:
            for dataset, part in summary["datasets"].items():
                entries.append((f"  {dataset or '(unnamed)'}", part))
            entries.append(("  macro average", summary["macro"]))
    measures = []
    for measure in MEASURES:
        if any(part.get(measure) is not None for _, part in entries):
            measures.append(measure)

    lines = [["", "n", *measures, "unscored"]]
    for name, part in entries:
        cells = [_cell(part, measure) for measure in measures]
        unscored = [f"{count} {cause}" for cause, count in part["unscored"].items() if count]
        lines.append([printable(name), str(part["n"]), *cells, ", ".join(unscored) or "0"])
    return _align(lines)


def format_runs(runs: Sequence[Path | str]) -> str:
    """A table of every evaluation in these folders."""
    summaries = {}
    question_sets = set()
    for run in runs:
        for name, folder in find_evaluations(run).items():
            summaries[name] = read_json(folder / "summary.json")
            rows = read_rows(folder / "scores.jsonl")
            question_sets.add(frozenset(row["question"] for row in rows))
    table = format_table(summaries)
    if len(question_sets) > 1:
        table += "\nnote: these were not all scored on the same questions"
    return table


def _cell(summary: Summary, measure: str) -> str:
    if summary.get(measure) is None:
        return "-"
    text = f"{summary[measure]:.{_decimals(measure)}f}"
    if measure in ("em", "f1", "judge"):  # every interval would not fit a terminal
        text += " [{:.3f}, {:.3f}]".format(*summary["intervals"][measure])
    return text


def _decimals(measure: str) -> int:
    return {"tokens": 0, "searches": 2}.get(measure, 3)


def _align(lines: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*lines)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def find_evaluations(folder: Path | str) -> dict[str, Path]:
    """The folders that hold a summary.json, by name, for an eval, stage or run folder (in stage order)."""
    folder = Path(folder)
    for candidate in (folder, folder / "eval"):
        if (candidate / "summary.json").is_file():
            return {str(folder): candidate}
    stages = [name for name in _stage_names(folder) if (folder / name / "eval/summary.json").is_file()]
    if not stages:
        raise UserError(f"{folder} holds no summary.json; name an eval, stage or run folder that was scored")
    return {str(folder / name): folder / name / "eval" for name in stages}


def _holds_stage_scores(folder: Path) -> bool:
    """Whether it is a scored stage, or a run that has one."""
    if (folder / "eval/generation.json").is_file():
        return (folder / "model").is_dir()
    return (folder / "metrics.jsonl").is_file() and any(folder.glob("*/eval/generation.json"))


def _harness_was_edited(setups: list[Summary]) -> bool:
    versions = {(digest(s["harness"]), s["harness_files"]) for s in setups if "harness_files" in s}
    return len(versions) > len({harness for harness, _ in versions})


def _stage_names(run: Path) -> list[str]:
    config = run / "config.yaml"
    try:
        names = list(yaml.safe_load(config.read_bytes()).get("stages") or {}) if config.is_file() else []
    except (yaml.YAMLError, AttributeError, TypeError):
        raise UserError(f"{config} is damaged; restore it, or name a stage's folder") from None
    return list(map(str, names)) or sorted(path.parents[1].name for path in run.glob("*/eval/summary.json"))


def compare(dirs: Sequence[Path], against: Sequence[Path]) -> dict[str, Any]:
    """`dirs` minus `against`, question by question. Each side's folders are seeds, and are averaged."""
    if not dirs or not against:
        raise UserError("a comparison has two sides; name at least one folder for each")
    folders = [_last_evaluation(Path(folder)) for folder in (*dirs, *against)]
    summaries = []
    runs = []  # for each folder, question id -> its row
    for folder in folders:
        summary = read_json(folder / "summary.json")
        if budget := summary["setup"].get("budget"):  # a setting added between two runs is no difference
            summary["setup"]["budget"] = Budget().model_dump() | budget
        summaries.append(summary)
        rows = read_rows(folder / "scores.jsonl")
        runs.append({row["id"]: row for row in rows})
    _refuse_mismatch(folders, summaries, runs)

    warnings = []
    for key in ("retriever", "budget"):
        used = [summary["setup"].get(key, "unknown") for summary in summaries]  # None if it never searched
        if len(set(map(digest, filter(None, used)))) > 1:
            warnings.append(f"the runs differ in {key}, so the difference is not the policy's alone")
    if _harness_was_edited([summary["setup"] for summary in summaries]):
        warnings.append("the harness's files were edited between the runs")
    if len({summary["judged_by"] is None for summary in summaries}) > 1:
        warnings.append("only some runs were judged, so the judge's scores are left out")
    for side in (folders[: len(dirs)], folders[len(dirs) :]):
        if keys := _differing_settings(side):
            warnings.append(f"the runs of one side are averaged as seeds, but differ in {', '.join(keys)}")

    measures = {}
    for name in MEASURES:
        values = _paired_scores(runs, name)
        if values.size:
            measures[name] = _paired(values[: len(dirs)], values[len(dirs) :])
    if lost := [name for name in measures if any(summary.get(name) is None for summary in summaries)]:
        warnings.append(
            f"an outage took most of a run's questions, and chose those left for {', '.join(lost)}"
        )
    if not measures:
        raise UserError("no question was scored in every run; evaluate the runs with void episodes again")
    return {
        "n": len(runs[0]),
        "dirs": list(map(str, folders[: len(dirs)])),
        "against": list(map(str, folders[len(dirs) :])),
        "measures": measures,
        "warnings": warnings,
    }


def _paired_scores(runs: list[dict[str, Row]], measure: str) -> np.ndarray:
    """[run, question], on the questions that every run scored."""
    values = np.array([[run[id].get(measure) for id in runs[0]] for run in runs], float)
    return values[:, ~np.isnan(values).any(0)]


def _last_evaluation(folder: Path) -> Path:
    last = list(find_evaluations(folder).values())[-1]
    if last not in (folder, folder / "eval") and last.parent.name != (stage := _stage_names(folder)[-1]):
        raise UserError(f"{folder} has not scored its last stage, {stage}; finish it, or name {last.parent}")
    return last


def _differing_settings(evaluations: list[Path]) -> list[str]:
    """Apart from the seed, among the stages that led to these evaluations."""
    runs = []
    for folder in evaluations:
        stage = folder.parent
        if len(evaluations) > 1 and (stage.parent / "config.yaml").is_file():
            settings = {}
            for name, config in load_stages(stage.parent / "config.yaml").items():
                for key, value in config.model_dump(exclude=_NOT_THE_EXPERIMENT).items():
                    settings[f"stages.{name}.{key}"] = value
                if name == stage.name:
                    break
            runs.append(settings)
    keys = dict.fromkeys(chain(*runs))
    differing = [key for key in keys if any(run.get(key) != runs[0].get(key) for run in runs)]
    return differing[:3]


def _refuse_mismatch(folders: list[Path], summaries: list[Summary], runs: list[dict[str, Row]]) -> None:
    questions = []
    judges = set()
    for folder, summary, run in zip(folders, summaries, runs):
        if len(run) != summary["n"]:
            raise UserError(f"{folder / 'scores.jsonl'} is missing or incomplete; score the run again")
        questions.append({id: (row["question"], row["answers"]) for id, row in run.items()})
        if questions[-1] != questions[0]:
            raise UserError(
                f"{folders[0]} and {folder} were scored on different questions; "
                "evaluate both with the same data.test, data.sample and data.seed"
            )
        if judge := summary["judged_by"]:
            judges.add(f"{judge['model']} (prompt {judge['prompt']})")
    if len(judges) > 1:
        raise UserError(f"the runs had different judges, {' and '.join(sorted(judges))}; score them with one")


def _paired(ours: np.ndarray, theirs: np.ndarray) -> dict[str, Any]:
    differences = ours.mean(0) - theirs.mean(0)  # [question]
    return {
        "n": len(differences),
        "mean": float(ours.mean()),
        "against": float(theirs.mean()),
        "difference": float(differences.mean()),
        "interval": bootstrap(differences.tolist()),
        "seeds": ours.mean(1).tolist(),
        "against_seeds": theirs.mean(1).tolist(),
    }


def format_comparison(result: dict[str, Any]) -> str:
    lines = [["", "pairs", "A", "B", "A - B", "95% interval"]]
    for name, pair in result["measures"].items():
        digits = _decimals(name)
        ours = _with_spread(pair["mean"], pair["seeds"], digits)
        theirs = _with_spread(pair["against"], pair["against_seeds"], digits)
        difference = f"{pair['difference']:+.{digits}f}"
        low, high = pair["interval"]
        interval = f"[{low:+.{digits}f}, {high:+.{digits}f}]"
        lines.append([name, str(pair["n"]), ours, theirs, difference, interval])
    heading = [f"A: {', '.join(result['dirs'])}", f"B: {', '.join(result['against'])}"]
    warnings = [f"warning: {text}" for text in result["warnings"]]
    return "\n".join([*heading, _align(lines), *warnings])


def _with_spread(mean: float, seeds: list[float], digits: int) -> str:
    text = f"{mean:.{digits}f}"
    if len(seeds) > 1:
        text += f" ({min(seeds):.{digits}f} to {max(seeds):.{digits}f})"
    return text
