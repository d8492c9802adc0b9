"""Does s3 beat RAG? One frozen generator answers from each arm's passages, and from the gold ones.

    python benchmarks/s3_recipe.py DATA [--config multihop_s3] [--out DIR] [--seeds 0 1] [key.sub=value ...]

DATA is as for multihop_recipe.py. The config has the stages `warm` and `rl`. Run it again to go on after a
stop. It writes table.md and curve.png beside the runs. See docs/results.md.

It serves an encoder-decoder generator itself. With --no-serve, the endpoint in `roles.generator` is your own.
"""

import argparse
import json
import sys
from pathlib import Path
from statistics import fmean
from typing import Any
from urllib.parse import urlsplit

sys.path.insert(0, str(Path(__file__).parents[1]))

from matplotlib.figure import Figure
from multihop_data import data_files
from multihop_reader import Reader, serve_reader
from multihop_recipe import markdown

from nanocapo import s3, train
from nanocapo.config import Config, Plug, load_settings, load_stages
from nanocapo.data import load_data
from nanocapo.data.layouts import read_passages
from nanocapo.errors import UserError, printable, run_command
from nanocapo.eval import evaluate
from nanocapo.records import Env, Task
from nanocapo.run.scores import compare, format_score
from nanocapo.runtime import Runtime
from nanocapo.storage import read_json, read_rows, write_text

Arms = dict[str, dict[int, Path]]  # evaluation folders, by arm and seed
Row = dict[str, Any]  # one step's metrics
RAG, WARM, PPO, GOLD = "naive RAG", "warm start", "PPO", "the gold passages"
METRIC = "span"  # GenAcc, without a judge


def score_run(run: Path, tasks: list[Task], corpus: Path) -> dict[str, Path]:
    """Every arm, with the generator and the budgets that PPO had."""
    config = load_settings(run / "rl/model")
    rag_k = (config.tasks.model_extra or {}).get("rag_k", 3)
    rag = config.model_copy(update={"harness": Plug(name="rag", k=rag_k, role="generator")})
    warm = config.model_copy(update={"model": str(run / "warm/model")})
    evaluate(Runtime(rag), tasks, run / "s3/rag")
    evaluate(Runtime(warm), tasks, run / "s3/warm")
    evaluate(with_gold_passages(config, tasks, corpus), tasks, run / "s3/gold")
    return {RAG: run / "s3/rag", WARM: run / "s3/warm", PPO: run / "rl/eval", GOLD: run / "s3/gold"}


def with_gold_passages(config: Config, tasks: list[Task], corpus: Path) -> Runtime:
    """The generator's ceiling: what a perfect searcher would earn."""
    wanted = {id for task in tasks for id in task.supporting_ids}
    by_id = {passage.id: passage for passage in read_passages(str(corpus)) if passage.id in wanted}
    if len(by_id) < len(wanted):
        raise UserError(f"{corpus} lacks {len(wanted) - len(by_id)} of the test's supporting passages")
    gold = {task.question: [by_id[id] for id in task.supporting_ids] for task in tasks}

    async def read_gold(question: str, env: Env) -> str:
        return await s3.generate(question, gold[question], env)

    runtime = Runtime(config)
    runtime.harness = read_gold
    return runtime


def score_of(evaluation: Path, measure: str) -> float:
    summary = read_json(evaluation / "summary.json")
    if any(summary["unscored"].values()):
        raise UserError(f"the generator failed on some questions in {evaluation}; run this again")
    return summary[measure]


def scores_table(arms: Arms) -> list[str]:
    rows = [["arm", "GenAcc, by seed", "passage recall", "against RAG", "against the warm start"]]
    for name, seeds in arms.items():
        accuracies = ", ".join(f"{score_of(folder, METRIC):.3f}" for folder in seeds.values())
        recall = fmean(score_of(folder, "retrieval_recall") for folder in seeds.values())
        over_rag = difference(seeds, arms[RAG]) if name != RAG else ""
        over_warm = difference(seeds, arms[WARM]) if name == PPO else ""
        rows.append([name, accuracies, "" if name == GOLD else f"{recall:.3f}", over_rag, over_warm])
    return markdown(rows)


def difference(ours: dict[int, Path], theirs: dict[int, Path]) -> str:
    """With its 95% interval over seeds and questions, as in a sweep."""
    gain = compare(list(ours.values()), list(theirs.values()), same_seeds=True)["measures"][METRIC]
    return format_score(METRIC, gain["difference"], gain["interval"], "+")


def ppo_steps(run: Path) -> list[Row]:
    rows = read_rows(run / "metrics.jsonl")
    return [row for row in rows if row["stage"] == "rl" and "nonzero_rewards" in row]


def signal_table(runs: dict[int, Path]) -> list[str]:
    rows = []
    for seed, run in runs.items():
        cells = _signal(ppo_steps(run))
        if not rows:
            rows.append(["seed", *cells])
        rows.append([str(seed), *cells.values()])
    return markdown(rows)


def _signal(steps: list[Row]) -> dict[str, str]:
    """What PPO had to learn from, as means over its steps. A step with no reward follows the critic alone."""
    rewarded = [step for step in steps if step["nonzero_rewards"]]
    unrewarded = [step for step in steps if not step["nonzero_rewards"]]
    return {
        "rewards that are not 0": mean_of(steps, "nonzero_rewards"),
        # With no reward, returns hardly vary, and a share of their variance means nothing.
        "explained variance": mean_of(rewarded, "explained_variance"),
        "steps with no reward": f"{len(unrewarded)} of {len(steps)}",
        "their gradient norm": mean_of(unrewarded, "grad_norm"),
        "that of other steps": mean_of(rewarded, "grad_norm"),
    }


def mean_of(steps: list[Row], metric: str) -> str:
    values = [step[metric] for step in steps if metric in step]
    return f"{fmean(values):.2f}" if values else "-"


def plot(file: Path, runs: dict[int, Path], arms: Arms) -> None:
    figure = Figure(figsize=(9, 3), layout="constrained")
    left, right = figure.subplots(1, 2)
    for seed, run in runs.items():
        gains = [step["reward"] for step in ppo_steps(run)]
        window = max(len(gains) // 4, 1)
        ends = range(window, len(gains) + 1)
        left.plot(ends, [fmean(gains[end - window : end]) for end in ends], label=f"seed {seed}")
    left.set(xlabel="PPO step", ylabel="Gain Beyond RAG, running mean", title="RAG's misses, in training")
    left.legend(frameon=False)

    for row, seeds in enumerate(arms.values()):
        accuracies = [score_of(folder, METRIC) for folder in seeds.values()]
        right.plot(accuracies, [row] * len(seeds), "o", color="C0", alpha=0.6)
    right.set(yticks=range(len(arms)), yticklabels=list(arms), title="test questions")
    right.set(xlabel="GenAcc, a dot a seed")
    right.invert_yaxis()
    figure.savefig(file, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a searcher by s3, and compare it with naive RAG.")
    parser.add_argument("data", metavar="DATA", help="a HotpotQA, 2Wiki or MuSiQue file, or a folder")
    parser.add_argument("overrides", nargs="*", metavar="key.sub=value")
    parser.add_argument("--config", default="multihop_s3")
    parser.add_argument("--out", type=Path, default=Path("runs/s3"))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--no-serve", action="store_true", help="the generator's endpoint is your own")
    args = parser.parse_intermixed_args()

    files = data_files(args.data, args.out / "data")
    overrides = [f"data.{part}={json.dumps(str(file))}" for part, file in files.items()] + args.overrides
    stages = load_stages(args.config, overrides)
    if list(stages) != ["warm", "rl"]:
        raise UserError(f"{args.config} needs the stages warm and rl, and no others")
    tasks = load_data(stages["rl"].data, stages["rl"].retriever).test
    if not all(task.supporting_ids for task in tasks):
        raise UserError(
            f"{files['test']} does not give each question's supporting_ids; the ceiling needs them"
        )
    generator = stages["rl"].roles["generator"]
    if generator.url and generator.model and not args.no_serve:
        reader = Reader(generator.model, args.out / "answers.jsonl", stages["rl"])
        serve_reader(reader, urlsplit(generator.url).port or 80)

    runs = {seed: args.out / f"seed-{seed}" for seed in args.seeds}
    arms: Arms = {name: {} for name in (RAG, WARM, PPO, GOLD)}
    for seed, run in runs.items():
        own = [f"seed={seed}", f"out={json.dumps(str(run))}"]
        train.main([f"--config={args.config}", *overrides, *own, "--resume"])
        for name, evaluation in score_run(run, tasks, files["corpus"]).items():
            arms[name][seed] = evaluation

    lines = [f"{len(tasks)} test questions.", "", *scores_table(arms), "", *signal_table(runs)]
    table = printable("\n".join(lines))
    write_text(args.out / "table.md", table + "\n")
    plot(args.out / "curve.png", runs, arms)
    print(f"\n{table}")


if __name__ == "__main__":
    run_command(main)
