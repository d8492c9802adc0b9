"""Train configs/multihop.yaml on a public file, and compare the searcher with what it has to beat.

    make multihop DATA=hotpot_dev_distractor_v1.json [OUT=runs/multihop] [SEEDS="0 1"] [ARGS="key=value ..."]
    python benchmarks/multihop_recipe.py DATA [--out DIR] [--seeds 0 1] [key.sub=value ...]

DATA may also be a folder with train.jsonl, test.jsonl and corpus.jsonl. Run it again to go on after a stop.
It writes table.md and curve.png beside the runs. See docs/multihop.md.
"""

import argparse
import json
import math
import sys
from pathlib import Path
from statistics import fmean

sys.path.insert(0, str(Path(__file__).parents[1]))

from matplotlib.figure import Figure
from multihop_baselines import ONE_SHOT, RULE, score_baselines
from multihop_data import data_files
from multihop_reader import Reader, read_all

from nanocapo import cpu, train
from nanocapo.config import Config, load_stages
from nanocapo.data import load_data
from nanocapo.errors import UserError, printable, run_command
from nanocapo.eval import prediction_row
from nanocapo.records import Task, read_episodes
from nanocapo.run.scores import compare, format_score, score_predictions
from nanocapo.storage import read_json, read_rows, write_text

MAX_PASSES = 4  # over the training questions: a small file gets a shorter run
FEW_QUESTIONS = 100  # a test set below this size proves nothing


def shortened(overrides: list[str], questions: int) -> list[str]:
    """Overrides that keep each stage within MAX_PASSES over the questions."""
    shorter = []
    for name, config in load_stages("multihop", overrides).items():
        steps = math.ceil(MAX_PASSES * questions / config.batch_size)
        if steps < config.steps:
            shorter += [f"stages.{name}.steps={steps}", f"stages.{name}.demonstrations.tasks=null"]
    return shorter


def shared_config(overrides: list[str]) -> Config:
    """What the baselines are played with. Arms compare only if they search the same data in the same way."""
    stages = load_stages("multihop", overrides)
    for section in ("data", "retriever", "harness"):
        if getattr(stages["warm"], section) != getattr(stages["rl"], section):
            raise UserError(
                f"the stages differ in {section}, so their scores would not compare; set it for both"
            )
    return stages["warm"]


def check_same_index(evaluations: dict[str, Path]) -> None:
    """A trained arm is scored once, and the baselines on every run."""
    searched = {
        name: read_json(path / "summary.json")["setup"]["retriever"] for name, path in evaluations.items()
    }
    for name, retriever in searched.items():
        if retriever not in (None, searched[ONE_SHOT]):
            again = f"delete {evaluations[name]} to score it again, or choose another OUT"
            raise UserError(f"the corpus has changed since '{name}' was scored; {again}")


def read_and_score(evaluation: Path, tasks: list[Task], reader: Reader) -> Path:
    """An arm's scores, with the reader's answers from its passages as the predictions."""
    by_id = {e.task_id: e for e in read_episodes(evaluation / "episodes") if not e.void}
    if len(by_id) < len(tasks):
        raise UserError(f"a service failed on some questions in {evaluation}; run this again")
    episodes = [by_id[task.id] for task in tasks]
    answers = read_all(episodes, reader)
    rows = []
    passages = []
    for task, episode, answer in zip(tasks, episodes, answers):
        rows.append(prediction_row(task, episode) | {"prediction": answer})
        passages.append(len(episode.passages))
    score_predictions(tasks, rows, evaluation / "read", setup={"passages": fmean(passages)})
    return evaluation / "read"


def scores_table(arms: dict[str, Path]) -> list[str]:
    scored = {name: read_json(folder / "summary.json") for name, folder in arms.items()}
    datasets = list(scored[ONE_SHOT]["datasets"])
    rows = [["", "recall", *datasets, "reader's F1", "passages", "searches", "tokens"]]
    for name, summary in scored.items():
        recalls = [summary["datasets"][dataset]["retrieval_recall"] for dataset in datasets]
        scores = [f"{score:.3f}" for score in (summary["retrieval_recall"], *recalls, summary["f1"])]
        costs = [
            f"{summary['setup']['passages']:.2f}",
            f"{summary['searches']:.2f}",
            f"{summary['tokens']:.0f}",
        ]
        rows.append([name, *scores, *costs])
    return markdown(rows)


def gains_table(arms: dict[str, Path], seeds: list[int]) -> list[str]:
    rows = [["gain of RL, with its paired 95% interval", "recall", "reader's F1"]]
    for seed in seeds:
        for baseline in (ONE_SHOT, RULE, f"warm start, seed {seed}"):
            measures = compare([arms[f"RL, seed {seed}"]], [arms[baseline]])["measures"]
            cells = []
            for name in ("retrieval_recall", "f1"):
                gain = measures[name]
                cells.append(format_score(name, gain["difference"], gain["interval"], "+"))
            rows.append([f"seed {seed}, over the {baseline.partition(',')[0]}", *cells])
    return markdown(rows)


def markdown(rows: list[list[str]]) -> list[str]:
    rule = ["---"] * len(rows[0])
    return [f"| {' | '.join(cells)} |" for cells in (rows[0], rule, *rows[1:])]


def plot(out: Path, arms: dict[str, Path], seeds: list[int]) -> None:
    figure = Figure(figsize=(9, 3), layout="constrained")
    left, right = figure.subplots(1, 2)
    for seed in seeds:
        rows = read_rows(out / f"seed-{seed}/metrics.jsonl")
        rewards = [row["reward"] for row in rows if row["stage"] == "rl" and "reward" in row]
        window = max(len(rewards) // 8, 1)
        ends = range(window, len(rewards) + 1)
        left.plot(ends, [fmean(rewards[end - window : end]) for end in ends], label=f"seed {seed}")
    left.set(xlabel="RL step", ylabel="sampled recall, running mean", title="training questions")
    left.legend(frameon=False)

    for row, folder in enumerate(arms.values()):
        summary = read_json(folder / "summary.json")
        interval = summary["intervals"]["retrieval_recall"]
        right.plot(interval, [row, row], "-", [summary["retrieval_recall"]], [row], "o", color="C0")
    right.set(yticks=range(len(arms)), yticklabels=list(arms), title="test questions")
    right.set(xlabel="greedy recall, with its 95% interval")
    right.invert_yaxis()
    figure.savefig(out / "curve.png", dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description="Train the multi-hop recipe and compare it with baselines.")
    parser.add_argument("data", metavar="DATA", help="a HotpotQA, 2Wiki or MuSiQue file, or an hf:// path")
    parser.add_argument("overrides", nargs="*", metavar="key.sub=value")
    parser.add_argument("--out", type=Path, default=Path("runs/multihop"))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--reader", default="google/flan-t5-base", help="an encoder-decoder model")
    args = parser.parse_intermixed_args()

    files = data_files(args.data, args.out / "data")
    overrides = [f"data.{part}={json.dumps(str(file))}" for part, file in files.items()] + args.overrides
    config = shared_config(overrides)
    data = load_data(config.data)
    if not all(task.supporting_ids or task.supporting_titles for task in data.test):
        raise UserError(
            f"{files['test']} does not name each question's supporting passages; recall needs them"
        )
    overrides += shortened(overrides, len(data.train))

    trained = {}
    for seed in args.seeds:
        run = args.out / f"seed-{seed}"
        train.main(
            ["--config=multihop", *overrides, f"seed={seed}", f"out={json.dumps(str(run))}", "--resume"]
        )
        trained[f"warm start, seed {seed}"] = run / "warm/eval"
        trained[f"RL, seed {seed}"] = run / "rl/eval"
    cpu.release_memory()
    baselines, rules = score_baselines(config, data, args.out / "baselines")
    check_same_index(baselines | trained)
    reader = Reader(args.reader, args.out / "answers.jsonl", config)
    arms = {}
    for name, evaluation in (baselines | trained).items():
        arms[name] = read_and_score(evaluation, data.test, reader)

    lines = [
        f"{len(data.test)} test questions. The best rule: {', then '.join(rules)}. The reader: {args.reader}."
    ]
    lines += ["", *scores_table(arms), "", *gains_table(arms, args.seeds)]
    if len(data.test) < FEW_QUESTIONS:
        lines += ["", "So few questions prove nothing: this run only shows that the recipe works end to end."]
    table = printable("\n".join(lines))
    write_text(args.out / "table.md", table + "\n")
    plot(args.out, arms, args.seeds)
    print(f"\n{table}")


if __name__ == "__main__":
    run_command(main)
