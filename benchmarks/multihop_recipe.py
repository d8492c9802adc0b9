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
from multihop_data import data_overrides
from multihop_reader import Reader, reader_prompt

from nanocapo import cpu, train
from nanocapo.config import Config, load_stages
from nanocapo.data import load_data
from nanocapo.errors import UserError, printable, run_command
from nanocapo.eval import prediction_row
from nanocapo.records import Task, read_episodes
from nanocapo.run.report import logged_curves
from nanocapo.run.scores import Summary, Table, compare, format_score, score_predictions
from nanocapo.storage import read_json, read_rows, write_text

MAX_PASSES = 4  # over the training questions: a small file gets a shorter run
RECALL = "retrieval_recall"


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
            raise UserError(f"the stages differ in {section}, so they would not compare; set it for both")
    return stages["warm"]


def check_same_index(evaluations: dict[str, Path]) -> None:
    """A trained arm is scored once, and the baselines on every run."""
    searched = {}
    for name, path in evaluations.items():
        searched[name] = read_json(path / "summary.json")["setup"]["retriever"]
        if searched[name] not in (None, searched[ONE_SHOT]):
            raise UserError(
                f"the corpus has changed since {path} was scored; delete that, or use another OUT"
            )


def train_seed(config: str, overrides: list[str], out: Path, seed: int) -> Path:
    run = out / f"seed-{seed}"
    own = [f"seed={seed}", f"out={json.dumps(str(run))}"]
    train.main(["--config", config, *overrides, *own, "--resume"])
    return run


def read_and_score(evaluation: Path, tasks: list[Task], reader: Reader) -> Path:
    """An arm's scores, with the reader's answers from its passages as the predictions."""
    by_id = {e.task_id: e for e in read_episodes(evaluation / "episodes") if not e.void}
    if len(by_id) < len(tasks):
        raise UserError(f"a service failed on some questions in {evaluation}; run this again")
    episodes = [by_id[task.id] for task in tasks]
    answers = reader.answer(list(map(reader_prompt, episodes)))
    for episode, answer in zip(episodes, answers):
        episode.answer = answer
    rows = list(map(prediction_row, tasks, episodes))
    passages = fmean(len(episode.passages) for episode in episodes)
    score_predictions(tasks, rows, evaluation / "read", setup={"passages": passages})
    return evaluation / "read"


def scores_table(summaries: dict[str, Summary]) -> Table:
    datasets = summaries[ONE_SHOT]["datasets"]
    table = [["", "recall", *datasets, "reader's F1", "searches", "tokens", "passages"]]
    for name, summary in summaries.items():
        row = [name]
        for part in (summary, *summary["datasets"].values()):
            row.append(format_score(RECALL, part[RECALL]))
        for measure in ("f1", "searches", "tokens"):
            row.append(format_score(measure, summary[measure]))
        table.append([*row, f"{summary['setup']['passages']:.2f}"])
    return table


def gain(measure: str, ours: list[Path], theirs: list[Path]) -> str:
    """With its paired 95% interval, over questions and over the seeds of each side."""
    result = compare(ours, theirs, same_seeds=True)["measures"][measure]
    return format_score(measure, result["difference"], result["interval"], "+")


def gains_table(arms: dict[str, Path], seeds: list[int]) -> Table:
    table = [["gain of RL, with its paired 95% interval", "recall", "reader's F1"]]
    for seed in seeds:
        trained = arms[f"RL, seed {seed}"]
        for baseline in (ONE_SHOT, RULE, f"warm start, seed {seed}"):
            gains = [gain(measure, [trained], [arms[baseline]]) for measure in (RECALL, "f1")]
            table.append([f"seed {seed}, over the {baseline}", *gains])
    return table


def write_tables(out: Path, caption: str, *tables: Table) -> None:
    text = caption + "\n"
    for header, *rows in tables:
        text += "\n"
        for cells in (header, ["---"] * len(header), *rows):
            text += f"| {' | '.join(cells)} |\n"
    write_text(out / "table.md", printable(text))
    print(printable(text))


def plot(out: Path, runs: list[Path], arms: dict[str, list[Path]], measure: str) -> None:
    """The training reward of each run, and each arm's test score by seed."""
    figure = Figure(figsize=(9, 3), layout="constrained")
    left, right = figure.subplots(1, 2)
    for run in runs:
        curves = logged_curves(read_rows(run / "metrics.jsonl"), "rl")
        rewards = [reward for _, reward in curves["reward"]]
        window = max(len(rewards) // 8, 1)
        ends = range(window, len(rewards) + 1)
        means = [fmean(rewards[end - window : end]) for end in ends]
        left.plot(ends, means, label=run.name)
    left.set(xlabel="RL step", ylabel="reward, running mean", title="training questions")
    left.legend(frameon=False)

    for name, folders in arms.items():
        for folder in folders:
            summary = read_json(folder / "summary.json")
            right.plot(summary["intervals"][measure], [name, name], color="C0", alpha=0.6)
            right.plot(summary[measure], name, "o", color="C0")
    right.set(xlabel=f"{measure}, with its 95% interval", title="test questions")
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

    overrides = data_overrides(args.data, args.out / "data") + args.overrides
    config = shared_config(overrides)
    data = load_data(config.data)
    if not all(task.supporting_ids or task.supporting_titles for task in data.test):
        raise UserError(f"{args.data} does not name each test question's supporting passages")
    overrides += shortened(overrides, len(data.train))

    runs = []
    trained = {}
    for seed in args.seeds:
        run = train_seed("multihop", overrides, args.out, seed)
        runs.append(run)
        trained[f"warm start, seed {seed}"] = run / "warm/eval"
        trained[f"RL, seed {seed}"] = run / "rl/eval"
    cpu.release_memory()
    arms, plan = score_baselines(config, data, args.out / "baselines")
    arms |= trained
    check_same_index(arms)
    print(f"{args.reader} is answering from each arm's passages")
    reader = Reader(args.reader, config)
    summaries = {}
    for name, evaluation in arms.items():
        arms[name] = read_and_score(evaluation, data.test, reader)
        summaries[name] = read_json(arms[name] / "summary.json")

    caption = f"{len(data.test)} test questions. Best rule: {', then '.join(plan)}. Reader: {args.reader}."
    write_tables(args.out, caption, scores_table(summaries), gains_table(arms, args.seeds))
    plot(args.out, runs, {name: [folder] for name, folder in arms.items()}, RECALL)


if __name__ == "__main__":
    run_command(main)
