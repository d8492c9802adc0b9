"""report.html, for a run or a sweep: tables, a chart of all that was logged, and sample episodes.

The page needs no network. Its layout is in report.html.jinja, which escapes every value.
"""

import math
from collections import Counter, defaultdict
from itertools import groupby
from pathlib import Path
from statistics import fmean
from typing import Any

import jinja2
import numpy as np

from nanocapo.errors import UserError
from nanocapo.records import ACTION, Call, Episode, read_episodes
from nanocapo.run.scores import Row, read_evaluation, score_table
from nanocapo.storage import read_json, read_rows, write_text

MAX_POINTS = 100  # of a curve; past that, each is a mean of neighbouring steps
MAX_GROUPS = 2  # shown from one file of episodes
MAX_EPISODES = 4  # of one group

Curve = dict[int, float]  # by step
Chart = dict[str, Any]


def write_report(run: Path) -> None:
    """Write `run`/report.html from what the folder holds now."""
    rows = read_rows(run / "metrics.jsonl")
    names = [row["stage"] for row in rows] + sorted(path.parent.name for path in run.glob("*/episodes"))
    summaries = {}
    sections = []
    for name in dict.fromkeys(names):
        folder = run / name
        curves = logged_curves(rows, name)
        charts: dict[str, dict[str, Curve]] = defaultdict(dict)  # `reward/f1` is drawn with `reward`
        for key, curve in curves.items():
            title, _, label = key.partition("/")
            charts[title][label or title] = curve
        section: dict[str, Any] = {"title": f"Stage {name}", "notes": [], "files": {}}
        if curves.get("tokens_trie") and (flat := sum(curves.get("tokens_flat", {}).values())):
            saved = 1 - sum(curves["tokens_trie"].values()) / flat
            section["notes"].append(f"The trie saved {saved:.0%} of tokens.")
        try:
            if (folder / "eval/summary.json").exists():
                summaries[name], _ = read_evaluation(folder / "eval")
            if (folder / "routing.json").exists():
                charts |= routing_curves(read_json(folder / "routing.json"))
            files = sorted(folder.glob("episodes/*.jsonl"))
            for file in dict.fromkeys(files[:1] + files[-1:]):
                section["files"][file.stem] = sample_groups(read_episodes(file))
        except UserError as error:  # a damaged record belongs on the page; it is no reason to stop training
            section["notes"].append(str(error))
        sections.append(section | {"charts": [chart(*item) for item in charts.items()]})
    if summaries:
        sections.insert(0, {"title": "Test scores", "tables": [score_table(summaries)]})
    write_page(run, sections)


def write_page(folder: Path, sections: list[dict[str, Any]]) -> None:
    """A section has a title, and any of: notes, tables, links, charts, and files of episodes."""
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    templates = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    templates.filters.update(number=number, nested=nested, by_route=by_route)
    page = templates.get_template("report.html.jinja").render(name=folder.resolve().name, sections=sections)
    write_text(folder / "report.html", page)


def logged_curves(rows: list[Row], stage: str) -> dict[str, Curve]:
    """Every metric that a stage logged, at the steps where it was finite. The rewards come first."""
    curves: dict[str, Curve] = defaultdict(dict)
    for row in rows:
        if row["stage"] != stage:
            continue
        for key, value in row.items():
            if key != "step" and isinstance(value, int | float) and math.isfinite(value):
                curves[key][row["step"]] = value
    for kind in ("action/", "status/"):  # shares: one that a step did not log did not happen
        shares = [curve for key, curve in curves.items() if key.startswith(kind)]
        for step in set().union(*shares):
            for curve in shares:
                curve.setdefault(step, 0.0)
    order = sorted(curves, key=lambda key: (not key.startswith("reward"), key))
    return {key: curves[key] for key in order}


def routing_curves(routing: dict[str, Any]) -> dict[str, dict[str, Curve]]:
    """CAPO's W as a chart over layers: each route's weight, or how many MLP units each set of routes has."""
    if not routing.get("units"):
        weights = {route: dict(enumerate(layers)) for route, layers in routing["weights"].items()}
        return {"CAPO: weight by layer": weights}
    layers = list(zip(*routing["units"].values()))  # [layer][route][unit]
    counts: dict[str, Curve] = defaultdict(lambda: dict.fromkeys(range(len(layers)), 0))
    for layer, by_route in enumerate(layers):
        owners = defaultdict(list)
        for route, units in zip(routing["units"], by_route):
            for unit in units:
                owners[unit].append(route)
        for routes, count in Counter(map(" and ".join, owners.values())).items():
            counts[routes][layer] = count
    return {"CAPO: units by layer": dict(sorted(counts.items()))}


def chart(title: str, curves: dict[str, Curve]) -> Chart:
    """What the template needs to draw curves as SVG: their points, in a box 100 wide and 100 high."""
    lines = {}  # [points, 2] each
    for label, curve in curves.items():
        stretches = np.array_split(sorted(curve.items()), min(len(curve), MAX_POINTS))
        lines[label] = np.array([stretch.mean(0) for stretch in stretches])
    steps = [step for curve in curves.values() for step in curve]
    values = np.concatenate(list(lines.values()))[:, 1]
    first, last = min(steps), max(steps)
    low, high = float(values.min()), float(values.max())
    if low == high:  # a flat line is drawn against 0
        low, high = sorted([0, high or 1])

    drawn = []
    for label, line in lines.items():
        x = 100 * (line[:, 0] - first) / max(last - first, 1)
        y = 100 * (high - line[:, 1]) / (high - low)  # SVG's y runs down
        points = [f"{across:.1f},{down:.1f}" for across, down in zip(x, y)]
        drawn.append({"label": label, "points": points, "last": curves[label][max(curves[label])]})
    return {"title": title, "lines": drawn, "x": [first, last], "y": [high, (low + high) / 2, low]}


def sweep_charts(arms: dict[str, list[dict[str, Curve]]]) -> list[Chart]:
    """From each arm's `logged_curves`, seed by seed: a chart for each metric, with a line for each arm."""
    charts: dict[str, dict[str, Curve]] = defaultdict(dict)
    for arm, runs in arms.items():
        by_seed = defaultdict(list)
        for run in runs:
            for key, curve in run.items():
                for step, value in curve.items():
                    by_seed[key, step].append(value)
        for (key, step), values in by_seed.items():
            charts[key].setdefault(arm, {})[step] = fmean(values)
    return [chart(title, curves) for title, curves in charts.items()]


def sample_groups(episodes: list[Episode]) -> list[list[Episode]]:
    """The groups whose rewards differ most, since they teach most: of each, its best and worst episodes."""
    by_draw = defaultdict(list)
    for episode in sorted(episodes, key=lambda episode: (episode.reward is None, -(episode.reward or 0))):
        by_draw[episode.group, episode.task_id].append(episode)

    def spread(group: list[Episode]) -> float:
        rewards = [episode.reward for episode in group if episode.reward is not None]
        return max(rewards) - min(rewards) if rewards else -1

    groups = sorted(by_draw.values(), key=spread, reverse=True)[:MAX_GROUPS]
    return [[best, *reversed(others)][:MAX_EPISODES] for best, *others in groups]


def nested(calls: list[Call]) -> list[tuple[int, Call]]:
    """Each call with its depth: a session lies one deeper than the one that opened it."""
    depths: dict[str, int] = {}
    for call in calls:
        depth = 0 if call.parent is None else depths[calls[call.parent].session] + 1
        depths.setdefault(call.session, depth)
    return [(depths[call.session], call) for call in calls]


def by_route(call: Call) -> list[tuple[str, str]]:
    """A reply as (route, text) pairs, with neighbours of one route joined; no route if it was not trained."""
    if not (call.trained and call.pieces):
        return [("", call.text)]
    runs = groupby(zip(call.routes, call.pieces), key=lambda pair: "action" if pair[0] == ACTION else "args")
    return [(route, "".join(piece for _, piece in run)) for route, run in runs]


def number(value: float | None) -> str:
    if value is None:
        return "–"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e6 else f"{value:.3g}"
