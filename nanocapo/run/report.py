"""report.html: a run's curves, CAPO partitions and sample episodes, in one file that needs no network.

Everything is read from the run folder, and whatever is not there yet is left out. The page's layout is in
report.html.jinja, which escapes every value; pictures are embedded as images, so no text becomes markup.
"""

import base64
import io
import math
import re
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import chain, cycle, groupby
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
import numpy as np
from matplotlib.colors import to_rgba_array
from matplotlib.figure import Figure
from matplotlib.image import imsave
from matplotlib.ticker import MaxNLocator

from nanocapo.errors import UserError
from nanocapo.records import ACTION, Call, Episode, read_episodes
from nanocapo.storage import read_json, read_rows, write_text

MAX_GROUPS = 2  # drawn from one episode file
MAX_EPISODES = 8  # from one file
MAX_CALLS = 40  # of one episode

# Title, what to read from it, and a pattern for its metrics.
_CHARTS = [
    ("Reward", "mean over a step's episodes, and its parts", r"reward(/.+)?"),
    ("Held-out score", "on data.valid", r"valid/.+"),
    ("Action mix", "share of the policy's actions", r"action/.+"),
    ("Episode status", "share of episodes", r"status/.+"),
    ("Entropy", "of the policy, on the tokens that were trained", r"entropy"),
    ("KL", "to the reference model", r"kl"),
    ("Clip fraction", "share of tokens whose ratio was clipped", r"clip_fraction"),
    ("Sampler gap", "between sampler and trainer log-probs", r"sampler_gap"),
    ("Route cosine", "action and args gradients conflict below 0", r"route_cosine"),
    ("Gradient norm", "in all, and per route", r"grad_norm(_.+)?"),
    ("Gradient kept", "the share of each route's norm that W lets through", r"grad_kept_.+"),
    ("Tokens saved by the trie", "a step's tokens, flat and in the trie", r"tokens_(flat|trie)"),
    ("Time by phase", "seconds a step", r"time/.+"),
    ("Loss", "negative log-likelihood in SFT, surrogate in RL", r"loss"),
    ("Value loss", "of the critic", r"value_loss"),
    ("Explained variance", "of the returns, by the critic; at 0 it knows nothing", r"explained_variance"),
    ("Learning rate", "after warm-up and decay", r"lr"),
]
_STACKED = ("Action mix", "Episode status", "Time by phase")
_PALETTE = ["#2b6cb0", "#e8710a", "#2f9e6e", "#8b5cc7", "#d1495b", "#1aa3b8", "#b8a01a", "#8d6e63", "#718096"]
_UNIT_COLOURS = {"action only": "#e8710a", "both": "#3d2a66", "args only": "#5b9be0", "neither": "#eef0f3"}
_ROUTE_COLOURS = {"grad_norm": "#718096", "grad_norm_action": "#e8710a", "grad_norm_args": "#2b6cb0"}

_Row = dict[str, Any]


@dataclass
class _Branch:
    """Consecutive calls of one session, each with the branches that it opened."""

    session: str
    above: "_Branch | None" = None
    steps: list[tuple[Call, list["_Branch"]]] = field(default_factory=list)


def write_report(run: Path) -> None:
    """Write `run`/report.html from what the folder holds now."""
    rows: dict[str, list[_Row]] = defaultdict(list)
    for row in read_rows(run / "metrics.jsonl"):
        rows[row["stage"]].append(row)
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(number=_number, tree=_tree, tokens=_tokens)
    page = templates.get_template("report.html.jinja").render(
        name=run.resolve().name,
        charts=[chart for spec in _CHARTS if (chart := _chart(*spec, rows))],
        stages=[_stage(run, name, rows.get(name, [])) for name in _stage_names(run, list(rows))],
        unit_colours=_UNIT_COLOURS,
        max_calls=MAX_CALLS,
    )
    write_text(run / "report.html", page)


def _stage_names(run: Path, logged: list[str]) -> list[str]:
    """In the order that they ran. One with no metrics was either reused, or has only just begun."""
    marks = ("model", "eval", "episodes", "routing.json")
    unlogged = sorted({path.parent.name for mark in marks for path in run.glob(f"*/{mark}")} - set(logged))
    reused = [name for name in unlogged if (run / name / "model").exists()]
    return reused + logged + [name for name in unlogged if name not in reused]


def _stage(run: Path, name: str, rows: list[_Row]) -> dict[str, Any]:
    folder = run / name
    flat, trie = (sum(_series(rows, key).values()) for key in ("tokens_flat", "tokens_trie"))
    stage: dict[str, Any] = {
        "name": name,
        "steps": max((row["step"] for row in rows), default=None),
        "saved": 1 - trie / flat if flat and trie else None,
        "files": [],
    }
    try:
        if (path := folder / "eval" / "summary.json").exists():
            stage["test"] = read_json(path)
        if (path := folder / "routing.json").exists():
            stage["routing"] = _routing(read_json(path))
        files = sorted((folder / "episodes").glob("*.jsonl"), key=lambda file: (len(file.name), file.name))
        for path in dict.fromkeys(files[:1] + files[-1:]):
            episodes = read_episodes(path)
            stage["files"].append({"name": path.stem, "total": len(episodes), "groups": _sample(episodes)})
    except UserError as error:  # a damaged record belongs on the page; it is no reason to stop training
        stage["problem"] = str(error)
    return stage


def _series(rows: list[_Row], key: str) -> dict[int, float]:
    """A metric by step, without the steps that lack it or where it was not finite."""
    return {row["step"]: row[key] for row in rows if row.get(key) is not None and math.isfinite(row[key])}


def _chart(title: str, note: str, pattern: str, rows: dict[str, list[_Row]]) -> dict[str, Any] | None:
    """One picture, in which the stages that logged these metrics stand side by side."""
    keys: list[str] = []
    for row in chain(*rows.values()):
        keys += [key for key in row if key not in keys and re.fullmatch(pattern, key)]
    stages: dict[str, dict[str, dict[int, float]]] = {}  # stage -> metric -> step -> value
    latest = {}
    for stage, stage_rows in rows.items():
        for key in keys:
            if series := _series(stage_rows, key):
                stages.setdefault(stage, {})[key] = series
                latest[key] = series[max(series)]
    if not stages:
        return None
    if title in _STACKED:  # shares of one step: what it did not log did not happen
        *_, curves = stages.values()
        last_step = max(max(series) for series in curves.values())
        latest = {key: curves.get(key, {}).get(last_step, 0.0) for key in latest}
    colours = {key: _ROUTE_COLOURS.get(key, colour) for key, colour in zip(keys, cycle(_PALETTE))}

    figure = Figure(figsize=(3.6, 2.0))
    figure.subplots_adjust(left=0.14, right=0.98, bottom=0.12, top=0.89, wspace=0.1)
    panels = figure.subplots(1, len(stages), sharey=True, squeeze=False)[0]
    for axes, (stage, curves) in zip(panels, stages.items()):
        _draw(axes, curves, colours, stacked=title in _STACKED)
        axes.text(1, 1.03, stage, transform=axes.transAxes, ha="right", size=8, c="#667085", parse_math=False)
        ticks = MaxNLocator(max(8 // len(stages), 1), steps=[1, 2, 5, 10], integer=True, min_n_ticks=1)
        axes.xaxis.set_major_locator(ticks)
    image = io.BytesIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}):  # the browser draws the letters, which is faster
        figure.savefig(image, format="svg", metadata={"Date": None})
    legend = [(key.split("/", 1)[-1], colours[key], value) for key, value in latest.items()]
    return {"title": title, "note": note, "image": _data_url("svg+xml", image), "legend": legend}


def _draw(axes: Any, curves: dict[str, dict[int, float]], colours: dict[str, str], stacked: bool) -> None:
    steps = sorted({step for series in curves.values() for step in series})
    if stacked:
        # A step is one unit wide, so that a single step shows too. What it did not log did not happen.
        edges = [step + side for step in steps for side in (-0.5, 0.5)]
        heights = [np.repeat([series.get(step, 0) for step in steps], 2) for series in curves.values()]
        axes.stackplot(edges, heights, colors=[colours[key] for key in curves], alpha=0.85, linewidth=0)
        axes.margins(x=0)
    else:
        for key, series in curves.items():
            marker = "o" if len(series) <= 12 else ""
            axes.plot(list(series), list(series.values()), c=colours[key], lw=1.4, marker=marker, ms=3)
    axes.spines[:].set_visible(False)
    axes.set_axisbelow(True)
    axes.grid(axis="y", color="#e4e7ec", linewidth=0.7)
    axes.tick_params(length=0, labelsize=8, labelcolor="#667085")
    axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_formatter(lambda value, _: _number(round(value, 12)))


def _routing(routing: dict[str, Any]) -> dict[str, Any]:
    """The file's fields, and for a partition of units its heat maps: a row a layer, a pixel a unit."""
    if not (units := routing.get("units")):
        return routing
    action, args = np.zeros((2, len(units["action"]), routing["width"]), dtype=bool)
    for layer, (action_units, args_units) in enumerate(zip(units["action"], units["args"])):
        action[layer, action_units] = True
        args[layer, args_units] = True
    kinds = np.select([action & ~args, action & args, args], [0, 1, 2], 3)  # positions in _UNIT_COLOURS
    return routing | {
        "layers": len(kinds),
        "shares": {name: float((kinds == kind).mean()) for kind, name in enumerate(_UNIT_COLOURS)},
        "map": _heat_map(kinds),
        "sorted_map": _heat_map(np.sort(kinds)),
    }


def _heat_map(kinds: np.ndarray) -> str:
    image = io.BytesIO()
    imsave(image, to_rgba_array(list(_UNIT_COLOURS.values()))[kinds], format="png")
    return _data_url("png", image)


def _data_url(kind: str, image: io.BytesIO) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(image.getvalue()).decode()}"


def _sample(episodes: list[Episode]) -> list[list[Episode]]:
    """A few groups, best episode first. Those whose rewards differ most come first: they teach most."""
    by_draw = defaultdict(list)
    for episode in sorted(episodes, key=lambda episode: (episode.reward is None, -(episode.reward or 0))):
        by_draw[episode.group, episode.task_id].append(episode)
    chosen: list[list[Episode]] = []
    room = MAX_EPISODES
    for group in sorted(by_draw.values(), key=_reward_spread, reverse=True)[:MAX_GROUPS]:
        if len(group) > MAX_EPISODES:  # too large to show whole: keep its best and its worst
            group = group[: MAX_EPISODES // 2] + group[-(MAX_EPISODES // 2) :]
        if len(group) <= room:
            chosen.append(group)
            room -= len(group)
    return chosen


def _reward_spread(group: list[Episode]) -> float:
    rewards = [episode.reward for episode in group if episode.reward is not None]
    return max(rewards) - min(rewards) if rewards else -1


def _tree(calls: list[Call]) -> list[_Branch]:
    """A call joins its session's branch if its parent is in or under it, and otherwise opens a branch."""
    roots: list[_Branch] = []
    placed: dict[int | None, tuple[_Branch | None, list[_Branch]]] = {}  # a call's branch, and its children
    for index, call in enumerate(calls):
        above, siblings = placed.get(call.parent, (None, roots))
        branch = above
        while branch and branch.session != call.session:
            branch = branch.above
        if branch is None:
            branch = _Branch(call.session, above)
            siblings.append(branch)
        children: list[_Branch] = []
        branch.steps.append((call, children))
        placed[index] = (branch, children)
    return roots


def _tokens(call: Call) -> list[tuple[str, str]]:
    """A reply as (route, text) pairs, with neighbours of one route joined; no route if it was not trained."""
    if not (call.trained and call.pieces and len(call.pieces) == len(call.routes)):
        return [("", call.text)]
    runs = groupby(zip(call.routes, call.pieces), key=lambda pair: "action" if pair[0] == ACTION else "args")
    return [(route, "".join(piece for _, piece in run)) for route, run in runs]


def _number(value: Any) -> str:
    if not isinstance(value, int | float):
        return "–"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e6 else f"{value:.3g}"
