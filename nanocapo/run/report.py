"""report.html, for a run or a sweep: tables, a chart of all that was logged, and sample episodes.

    nanocapo report RUN [--step N | --test]

The page needs no network. Its layout is in report.html.jinja, which escapes every value.
"""

import argparse
import contextlib
import math
from collections import Counter, defaultdict
from itertools import chain
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from nanocapo.config import load_stages
from nanocapo.errors import UserError
from nanocapo.records import ACTION, Call, Episode, read_episodes
from nanocapo.run import scores
from nanocapo.run.diagnosis import diagnose, exported
from nanocapo.run.scores import Row, Table, read_evaluation, score_table
from nanocapo.storage import read_json, read_rows, write_text

MAX_POINTS = 100  # of a curve; past that, each is a mean of neighbouring steps
MAX_GROUPS = 2  # shown from one file of episodes
MAX_EPISODES = 4  # of one group
MAX_TOKENS = 2000  # of one reply

Curve = list[tuple[int, float]]  # (step, value); a step comes once for each seed
Charts = dict[str, dict[str, Curve]]  # by title, then by label


def write_report(run: Path, show: str = "") -> None:
    """Write `run`/report.html from what the folder holds now. `show` is a pattern for files of episodes."""
    rows = read_rows(run / "metrics.jsonl")
    names = [row["stage"] for row in rows]
    names += sorted(path.parent.name for path in run.glob("*/episodes"))
    sections = [stage_section(run / name, rows, show) for name in dict.fromkeys(names)]
    try:
        tables, findings = outcome(run)
    except UserError as error:
        tables, findings = [], [str(error)]
    if tables or findings:
        sections.insert(0, {"title": "Did it help?", "findings": findings, "tables": tables})
    write_page(run, sections)


def outcome(run: Path) -> tuple[list[Table], list[str]]:
    """A table, if there are test scores, of each stage beside its start; and what went wrong."""
    stages = load_stages(run / "config.yaml") if (run / "config.yaml").exists() else {}
    summaries: dict[str, Row] = {}  # by label
    findings = []
    for name, config in stages.items():
        found = diagnose(run / name, config)
        before, after = scores.start_evaluation(run / name, stages), run / name / "eval"
        if before.parent.name == name and (before / "summary.json").exists():
            label = f"start of {name}" if summaries or "start" in stages else "start"
            summaries[label], _ = read_evaluation(before)
        if (after / "summary.json").exists():
            best = exported(run / name).get("best_step")
            summary, _ = read_evaluation(after)
            summaries[name if best is None else f"{name}, best at step {best}"] = summary
            with contextlib.suppress(UserError):  # the start is unscored, or the questions have changed since
                changes = summary["changes"] = scores.compare([after], [before])["measures"]
                if not found and "f1" in changes and changes["f1"]["interval"][1] < 0:
                    found = [("its test F1 is below its start's", "lower optim.lr, or set checkpoints.best")]
        findings += [f"stage {name}: {evidence}; {remedy}" for evidence, remedy in found]
    return [score_table(summaries)] if summaries else [], findings


def closing_words(run: Path) -> str:
    tables, findings = outcome(run)
    warnings = [f"warning: {finding}" for finding in findings]
    return "\n".join([*map(scores.format_table, tables), *warnings, f"report: {run / 'report.html'}"])


def stage_section(stage: Path, rows: list[Row], show: str = "") -> dict[str, Any]:
    curves = logged_curves(rows, stage.name)
    charts: Charts = defaultdict(dict)
    for key, curve in curves.items():
        title, _, label = key.partition("/")  # `reward/f1` is drawn with `reward`
        charts[title][label or title] = curve
    notes = []
    episodes = {}
    if flat := sum(tokens for _, tokens in curves.get("tokens_flat", [])):
        trie = sum(tokens for _, tokens in curves.get("tokens_trie", []))
        notes.append(f"The trie saved {1 - trie / flat:.0%} of tokens.")
    try:
        if (stage / "routing.json").exists():
            charts |= routing_chart(read_json(stage / "routing.json"))
        files = sorted(stage.glob(show or "episodes/*.jsonl"))
        for file in files if show else files[:1] + files[1:][-1:]:
            episodes[file.stem] = sample_groups(read_episodes(file), None if show else MAX_GROUPS)
    except UserError as error:  # a damaged record belongs on the page; it is no reason to stop training
        notes.append(str(error))
    return {"title": f"Stage {stage.name}", "notes": notes, "charts": charts, "files": episodes}


def write_page(folder: Path, sections: list[dict[str, Any]]) -> None:
    """A section has a title, and any of: notes, tables, charts, and files of episodes."""
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    templates = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    templates.filters.update(number=number, plot=plot, by_route=by_route)
    template = templates.get_template("report.html.jinja")
    page = template.render(name=folder.resolve().name, sections=sections)
    write_text(folder / "report.html", page)


def logged_curves(rows: list[Row], stage: str) -> dict[str, Curve]:
    """Every metric that a stage logged, at the steps where it was finite. The rewards come first."""
    rows = [row for row in rows if row["stage"] == stage]
    keys = set(chain(*rows)) - {"step"}
    curves = defaultdict(list)
    for key in sorted(keys, key=lambda key: (not key.startswith("reward"), key)):
        is_share = key.startswith(("action/", "status/"))  # one that a step did not log did not happen
        for row in rows:
            value = row.get(key, 0.0 if is_share and row["step"] else None)
            if isinstance(value, int | float) and math.isfinite(value):
                curves[key].append((row["step"], value))
    return curves


def routing_chart(routing: dict[str, Any]) -> Charts:
    """CAPO's W over layers: each route's weight, or how many MLP units it has to itself."""
    curves: dict[str, Curve] = defaultdict(list)
    units = routing.get("units")  # [route][layer][unit]
    if not units:
        for route, weights in routing["weights"].items():
            curves[route] = list(enumerate(weights))
        return {"CAPO: weight by layer": curves}
    for layer, chosen in enumerate(zip(*units.values())):
        routes_with = Counter(chain(*chosen))
        for route, own in zip(units, chosen):
            alone = sum(routes_with[unit] == 1 for unit in own)
            curves[route].append((layer, alone))
        shared = sum(count > 1 for count in routes_with.values())
        curves["shared"].append((layer, shared))
    return {"CAPO: units by layer": curves}


def plot(curves: dict[str, Curve]) -> dict[str, Any]:
    """What the template needs to draw curves as SVG: their points, in a box 100 wide and 100 high."""
    first, _ = min(chain(*curves.values()))
    last, _ = max(chain(*curves.values()))
    width = (last - first) // MAX_POINTS + 1
    lines = {}  # [points, 2] each
    for label, curve in curves.items():
        stretches = defaultdict(list)
        for step, value in sorted(curve):
            stretches[step // width].append((step, value))
        lines[label] = np.array([np.mean(points, 0) for points in stretches.values()])
    _, values = np.concatenate(list(lines.values())).T
    low, high = values.min(), values.max()
    if low == high:  # a flat line is drawn against 0
        low, high = sorted([0, high or 1])

    drawn = []
    for label, line in lines.items():
        points = []
        for step, value in line:
            x = 100 * (step - first) / max(last - first, 1)
            y = 100 * (high - value) / (high - low)  # SVG's y runs down
            points.append(f"{x:.1f},{y:.1f}")
        drawn.append({"label": label, "points": points, "last": value})
    return {"lines": drawn, "x": [first, last], "y": [high, (low + high) / 2, low]}


def sample_groups(episodes: list[Episode], limit: int | None) -> list[list[Episode]]:
    """The groups whose rewards differ most, since they teach most: of each, its best and worst episodes."""

    def reward(episode: Episode) -> float:
        return episode.reward or 0.0

    by_draw = defaultdict(list)
    for episode in sorted(episodes, key=reward):
        by_draw[episode.group, episode.task_id].append(episode)
    groups = list(by_draw.values())
    groups.sort(key=lambda group: reward(group[0]) - reward(group[-1]))
    return [[best, *others][: limit and MAX_EPISODES] for *others, best in groups[:limit]]


def by_route(call: Call) -> list[tuple[str, str]]:
    """A reply as (route, text) pairs, token by token; with no route if it was not trained."""
    if not (call.trained and call.pieces):
        return [("", call.text)]
    pairs = []
    for route, piece in zip(call.routes[:MAX_TOKENS], call.pieces):
        pairs.append(("action" if route == ACTION else "args", piece))
    return pairs


def number(value: float | None) -> str:
    if value is None:
        return "–"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e6 else f"{value:.3g}"


def main() -> None:
    parser = argparse.ArgumentParser(description="Rebuild a run's report.html, and print its closing table.")
    parser.add_argument("run", type=Path)
    shown = parser.add_mutually_exclusive_group()
    shown.add_argument("--step", type=int, help="show every group of this RL step")
    shown.add_argument("--test", action="store_true", help="show every test episode")
    args = parser.parse_args()
    show = "eval/episodes/*.jsonl" if args.test else ""
    if args.step is not None:
        show = f"episodes/step-{args.step:06d}.jsonl"
    if not (args.run / "config.yaml").exists():
        raise UserError(f"{args.run} is not a run; name the `out` folder of train.py")
    if show and not any(args.run.glob(f"*/{show}")):
        raise UserError(f"no stage of {args.run} has {show}; check the folder and the step")
    write_report(args.run, show)
    print(closing_words(args.run))
