"""Does s3 beat RAG? One frozen generator answers from each arm's passages, and from the gold ones.

    python benchmarks/s3_recipe.py DATA [--config multihop_s3] [--out DIR] [--seeds 0 1] [key.sub=value ...]

DATA is as for multihop_recipe.py. The config has the stages `warm` and `rl`. Run it again to go on after a
stop. It writes table.md and curve.png beside the runs. See docs/results.md.

It serves an encoder-decoder generator itself. With --no-serve, the endpoint in `roles.generator` is your own.
"""

import argparse
import sys
from pathlib import Path
from statistics import fmean
from urllib.parse import urlsplit

sys.path.insert(0, str(Path(__file__).parents[1]))

from multihop_baselines import with_harness
from multihop_data import data_overrides
from multihop_reader import Reader, serve_reader
from multihop_recipe import RECALL, gain, plot, train_seed, write_tables

from nanocapo import s3
from nanocapo.config import Config, load_settings, load_stages
from nanocapo.data import load_data
from nanocapo.data.layouts import read_passages
from nanocapo.errors import UserError, run_command
from nanocapo.eval import evaluate
from nanocapo.records import Env, Task
from nanocapo.run.scores import Table, is_scored
from nanocapo.runtime import Runtime
from nanocapo.storage import read_json

RAG = "naive RAG"
WARM = "warm start"
GOLD = "the gold passages"
FOLDERS = {RAG: "s3/rag", WARM: "s3/warm", "PPO": "rl/eval", GOLD: "s3/gold"}  # each arm's, in a run
METRIC = "span"  # GenAcc, without a judge


def score_run(run: Path, tasks: list[Task], corpus: str) -> None:
    """The other arms, with the generator and the budgets that PPO had."""
    config = load_settings(run / "rl/model")
    rag_k = getattr(config.tasks, "rag_k", 3)
    warm = config.model_copy(update={"model": str(run / "warm/model")})
    evaluate(with_harness(config, name="rag", k=rag_k, role="generator"), tasks, run / FOLDERS[RAG])
    evaluate(Runtime(warm), tasks, run / FOLDERS[WARM])
    evaluate(with_gold_passages(config, tasks, corpus), tasks, run / FOLDERS[GOLD])
    for folder in FOLDERS.values():
        if not is_scored(run / folder):
            raise UserError(f"the generator failed on some questions in {run / folder}; run this again")


def with_gold_passages(config: Config, tasks: list[Task], corpus: str) -> Runtime:
    """The generator's ceiling: what a perfect searcher would earn."""
    wanted = {id for task in tasks for id in task.supporting_ids}
    by_id = {passage.id: passage for passage in read_passages(corpus) if passage.id in wanted}
    if len(by_id) < len(wanted):
        raise UserError(f"{corpus} lacks {len(wanted) - len(by_id)} of the test's supporting passages")
    gold = {task.question: [by_id[id] for id in task.supporting_ids] for task in tasks}

    async def read_gold(question: str, env: Env) -> str:
        return await s3.generate(question, gold[question], env)

    runtime = Runtime(config)
    runtime.harness = read_gold
    return runtime


def scores_table(arms: dict[str, list[Path]]) -> Table:
    table = [["arm", "GenAcc, by seed", "passage recall", "against RAG", "against the warm start"]]
    for name, folders in arms.items():
        summaries = [read_json(folder / "summary.json") for folder in folders]
        accuracies = ", ".join(f"{summary[METRIC]:.3f}" for summary in summaries)
        recall = fmean(summary[RECALL] for summary in summaries)
        over_rag = gain(METRIC, folders, arms[RAG]) if name != RAG else ""
        over_warm = gain(METRIC, folders, arms[WARM]) if name == "PPO" else ""
        table.append([name, accuracies, "" if name == GOLD else f"{recall:.3f}", over_rag, over_warm])
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a searcher by s3, and compare it with naive RAG.")
    parser.add_argument("data", metavar="DATA", help="a HotpotQA, 2Wiki or MuSiQue file, or a folder")
    parser.add_argument("overrides", nargs="*", metavar="key.sub=value")
    parser.add_argument("--config", default="multihop_s3")
    parser.add_argument("--out", type=Path, default=Path("runs/s3"))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--no-serve", action="store_true", help="the generator's endpoint is your own")
    args = parser.parse_intermixed_args()

    overrides = data_overrides(args.data, args.out / "data") + args.overrides
    stages = load_stages(args.config, overrides)
    if list(stages) != ["warm", "rl"]:
        raise UserError(f"{args.config} needs the stages warm and rl, and no others")
    config = stages["rl"]
    tasks = load_data(config.data, config.retriever).test
    if not all(task.supporting_ids for task in tasks):
        raise UserError(f"{args.data} does not give each test question's supporting_ids")
    generator = config.roles["generator"]
    if generator.url and generator.model and not args.no_serve:
        port = urlsplit(generator.url).port or 80
        serve_reader(Reader(generator.model, config), port)

    runs = []
    for seed in args.seeds:
        run = train_seed(args.config, overrides, args.out, seed)
        score_run(run, tasks, str(config.data.corpus))
        runs.append(run)
    arms = {}
    for name, folder in FOLDERS.items():
        arms[name] = [run / folder for run in runs]
    write_tables(args.out, f"{len(tasks)} test questions.", scores_table(arms))
    plot(args.out, runs, arms, METRIC)


if __name__ == "__main__":
    run_command(main)
