"""Evaluate: generate predictions, score them, compare runs.

    [python | torchrun ...] eval.py --config FILE [key.sub=value ...] [--stage NAME] [--out DIR]
    python eval.py --questions Q --predictions P --out DIR [--judge-url URL --judge-model NAME]
    python eval.py --compare DIR... --against DIR...
    python eval.py --table DIR...

Generation is greedy, and goes on where it stopped. The metrics are in rewards.py and scoring.py.
"""

import argparse
import functools
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from nanocapo import cpu
from nanocapo.config import (
    SAVED_SETTINGS,
    Config,
    Role,
    load_settings,
    load_stages,
    stage_named,
    with_defaults,
)
from nanocapo.data import load_data
from nanocapo.data.layouts import read_tasks
from nanocapo.errors import ServiceError, UserError, run_command, warn
from nanocapo.records import Episode, Task, write_episodes
from nanocapo.rewards import holds_answer, share_found
from nanocapo.run import scores as summaries
from nanocapo.run.folders import warn_of_a_moved_split
from nanocapo.run.scoring import read_predictions, score_predictions
from nanocapo.run.staleness import Inputs
from nanocapo.storage import append_rows, digest, read_json, read_rows, write_json, write_rows

if TYPE_CHECKING:  # what needs torch is imported on use, so that scoring starts at once
    from nanocapo.runtime import Runtime

# The settings that decide a prediction.
GENERATION = {"model", "template", "data", "retriever", "roles", "budget", "harness", "precision", "seed"}


def evaluate(runtime: "Runtime", tasks: Sequence[Task], out: Path | str | None = None) -> dict[str, Any]:
    """Predict and score. `out` gets predictions batch by batch, and keeps those that it has."""
    from nanocapo import distributed
    from nanocapo.rollout import rollout

    config = runtime.config
    folder = Path(out) if out else None
    inputs = Inputs(runtime)
    rows = {}  # by task id
    if folder:
        rows = distributed.broadcast_from_main(
            lambda: inputs.without_stale(_earlier_predictions(folder, config), tasks, folder)
        )
    todo = [task for task in tasks if task.id not in rows or rows[task.id]["status"] == "void"]
    runtime.outages.retried = {task.id for task in todo if task.id in rows}

    size = config.memory.episodes * distributed.world_size()
    hidden = None if distributed.is_main() else True
    with tqdm(desc="eval", total=len(todo), leave=False, disable=hidden) as progress:
        for start in range(0, len(todo), size):
            batch = todo[start : start + size]
            episodes = rollout(runtime, batch, key=("eval", batch[0].id), greedy=True, score=False)
            new_rows = list(map(prediction_row, batch, episodes))
            if folder and distributed.is_main():
                new_rows = list(map(inputs.marked, batch, new_rows))
                name = digest([task.id for task in batch])
                write_episodes(folder / "episodes" / f"batch-{name}.jsonl", episodes)
                append_rows(folder / "predictions.jsonl", new_rows)
            for row in new_rows:
                rows[row["id"]] = row
            progress.update(len(batch))

    def score() -> dict[str, Any]:
        if folder:  # a void question that was tried again has two rows by now
            write_rows(folder / "predictions.jsonl", rows.values())
        predictions = [rows[task.id] for task in tasks]
        searched = any(row["searches"] for row in predictions)
        setup = config.model_dump(mode="json", include={"harness", "budget"})
        setup["retriever"] = runtime.retriever.identity if searched else None
        setup["harness_files"] = inputs.harness_files
        judge = config.roles["judge"] if config.eval.judge else None
        return score_predictions(list(tasks), predictions, folder, judge, setup)

    return distributed.broadcast_from_main(score)


def validate(runtime: "Runtime", tasks: Sequence[Task]) -> dict[str, float]:
    """The metrics of a periodic evaluation. An outage gives none, and must not cost the step's checkpoint."""
    try:
        summary = evaluate(runtime, tasks)
    except ServiceError as error:
        warn(f"this step has no validation scores: {error}")
        return {}
    metrics = {}
    for name in ("em", "f1", "judge", "retrieval_recall"):
        if summary.get(name) is not None:
            metrics[f"valid/{name}"] = summary[name]
    return metrics


def score_stage(folder: Path, config: Config) -> None:
    """Score a trained stage on `data.test`, from its saved model as a user would load it, and report.

    That is done once. Only the questions that a failing service left unscored are tried again.
    """
    from nanocapo import distributed
    from nanocapo.run.folders import MAY_CHANGE
    from nanocapo.run.report import write_report
    from nanocapo.runtime import Runtime

    summary = folder / "eval" / "summary.json"

    def is_scored() -> bool:
        return summary.exists() and not any(read_json(summary)["unscored"].values())

    cpu.release_memory()
    data = functools.cache(lambda: load_data(config.data, config.retriever))  # a scored stage may need none
    if config.data.split.test and distributed.is_main():  # even if it is scored: a later stage builds on it
        warn_of_a_moved_split(folder, data())
    if not distributed.broadcast_from_main(is_scored) and (tasks := data().test):
        present = {key: getattr(config, key) for key in MAY_CHANGE}
        saved = load_settings(folder / "model").model_copy(update=present)
        evaluate(Runtime(saved), tasks, folder / "eval")
        cpu.release_memory()
    distributed.broadcast_from_main(lambda: write_report(folder.parent))


def _earlier_predictions(out: Path, config: Config) -> dict[str, dict[str, Any]]:
    settings = _generation_settings(config)
    if (out / "generation.json").exists():
        if _stored_settings(out / "generation.json") != settings:
            raise UserError(
                f"{out} holds predictions made with other settings or weights; choose another --out"
            )
    elif (out / "predictions.jsonl").exists():
        raise UserError(f"{out} holds predictions from elsewhere; choose another --out")
    write_json(out / "generation.json", settings)
    return {row["id"]: row for row in read_rows(out / "predictions.jsonl")}


def _generation_settings(config: Config) -> dict[str, Any]:
    settings = config.model_dump(mode="json", include=GENERATION)
    settings["roles"].pop("judge", None)
    weights = sorted(Path(config.model).glob("*.safetensors"))  # a folder may be trained again, or moved
    settings["model"] = [_file_digest(file) for file in weights] or config.model
    return settings


def _stored_settings(file: Path) -> dict[str, Any]:
    stored = read_json(file)
    return with_defaults(stored, GENERATION - {"model"}) | {"model": stored["model"]}


def _file_digest(file: Path) -> str:
    """Of 256 small blocks spread over the file, which may be many gigabytes."""
    blocks = []
    with file.open("rb") as stream:
        for block in range(256):
            stream.seek(file.stat().st_size * block // 256)
            blocks.append(stream.read(4096).hex())
    return digest(blocks)


def prediction_row(task: Task, episode: Episode) -> dict[str, Any]:
    passages = episode.passages
    labelled = task.supporting_ids or task.supporting_titles
    return {
        "id": task.id,
        "prediction": episode.answer,
        "status": episode.status,
        "searches": len(episode.searches),
        "tokens": sum(call.reply_tokens for call in episode.calls),
        "retrieval_recall": share_found(task, passages) if labelled else None,
        "answer_retrieved": int(holds_answer(task, passages)),
    }


def resolve(file: str, overrides: Sequence[str], stage: str | None) -> tuple[Config, Path]:
    """The settings to run, and the folder that results belong in.

    The model is the one that `model=` names, else the stage's trained one, else the stage's starting one.
    A trained model runs with the roles, harness and budgets saved beside it; overrides still win.
    """
    stages = load_stages(file, overrides)
    name = stage or next(reversed(stages))
    if name not in stages:
        raise UserError(f"there is no stage {name}; choose from {', '.join(stages)}")
    config = stages[name]
    folder = Path(config.out) / name
    named = [override.removeprefix("model=") for override in overrides if override.startswith("model=")]
    if named:
        config = config.model_copy(update={"model": named[-1]})
        earlier = stage_named(config.model)
        model = Path(config.out, earlier, "model") if earlier else Path(config.model)
    elif (folder / "model").exists():
        model = folder / "model"
    elif stage_named(config.model):
        raise UserError(f"{folder / 'model'} does not exist; train it, or name a model with model=NAME")
    else:
        model = Path(config.model)
    if not (model / SAVED_SETTINGS).exists():
        return config, folder

    plain = [override.removeprefix(f"stages.{name}.") for override in overrides]
    saved = load_settings(model, [override for override in plain if not override.startswith("stages.")])
    for key in ("harness", "budget", "template"):
        if getattr(saved, key) != getattr(config, key):
            warn(
                f"using the {key} that was saved with {model}, not the config's; for another, pass {key}=..."
            )
    update = {key: getattr(saved, key) for key in ("model", "out", "harness", "budget", "template", "roles")}
    if "judge" in config.roles:
        update["roles"]["judge"] = config.roles["judge"]
    return config.model_copy(update=update), folder


def generate(args: argparse.Namespace) -> None:
    from nanocapo import distributed
    from nanocapo.runtime import Runtime

    cpu.tune_memory()  # first, since a plug-in may make a tensor as it is imported
    config, folder = resolve(args.config, args.overrides, args.stage)
    data = load_data(config.data, config.retriever)
    if not data.test:
        raise UserError("there are no test questions; set data.test")
    if config.data.split.test:
        warn_of_a_moved_split(folder, data)
    out = args.out or _default_folder(folder, config)
    with distributed.joined(config.device):
        summary = evaluate(Runtime(config), data.test, out)
        if distributed.is_main():
            print(f"model: {config.model}")
            _print_summary(summary, out)


def _default_folder(stage: Path, config: Config) -> Path:
    """One that these settings have been scored into before, whatever release named it; else a new one."""
    for earlier in sorted(stage.glob("eval-????????/generation.json")):
        if _stored_settings(earlier) == _generation_settings(config):
            return earlier.parent
    return stage / f"eval-{digest(_generation_settings(config))[:8]}"


def score_file(args: argparse.Namespace) -> None:
    if not (args.questions and args.out):
        raise UserError("--predictions needs --questions and --out")
    if bool(args.judge_url) != bool(args.judge_model):
        raise UserError("a judge needs both --judge-url and --judge-model")
    own_predictions = Path(args.predictions).resolve().parent == args.out.resolve()
    if (args.out / "generation.json").exists() and not own_predictions:
        raise UserError(f"{args.out} holds the scores of other predictions; choose another --out")
    if summaries._holds_stage_scores(args.out):  # new scores beside them would be read in their place
        raise UserError(f"{args.out} is a run or a stage, with scores of its own; choose another --out")
    judge = args.judge_url and Role(
        url=args.judge_url, model=args.judge_model, api_key_env=args.judge_key_env
    )
    tasks = read_tasks(args.questions, own_ids=True)
    predictions = read_predictions(args.predictions, tasks)
    summary = score_predictions(tasks, predictions, args.out, judge or None)
    _print_summary(summary, args.out)


def _compare(args: argparse.Namespace) -> None:
    if not args.against:
        raise UserError("--compare needs --against DIR...")
    result = summaries.compare(args.compare, args.against)
    folders = Counter(Path(folder).resolve() for folder in result["dirs"] + result["against"])
    [(commonest, count)] = folders.most_common(1)
    if count > 1:
        raise UserError(f"{commonest} is named twice; name each run once, on one side")
    print(summaries.format_comparison(result))


def _print_summary(summary: dict[str, Any], out: Path) -> None:
    print(summaries.format_table({out.name: summary}), f"saved in {out}", sep="\n")
    if summary["em"] is None or (summary["judged_by"] and summary.get("judge") is None):
        raise ServiceError(
            "a service failed on most questions, so no mean is given; fix it and run this again"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description="Generate predictions, score them, or compare runs.")
    mode = parser.add_mutually_exclusive_group(required=True)
    mode.add_argument("--config", help="generate and score: a YAML file, or the name of a shipped one")
    mode.add_argument("--predictions", help="score a file of {id, prediction} rows")
    mode.add_argument("--compare", nargs="+", type=Path, metavar="DIR", help="runs, one a seed")
    mode.add_argument("--table", nargs="+", type=Path, metavar="DIR", help="print the scores of runs")
    parser.add_argument("overrides", nargs="*", metavar="key.sub=value")
    parser.add_argument("--stage", help="whose model to run (default: the last)")
    parser.add_argument("--out", type=Path, metavar="DIR")
    parser.add_argument("--questions")
    parser.add_argument("--judge-url")
    parser.add_argument("--judge-model")
    parser.add_argument("--judge-key-env", metavar="VARIABLE", help="the variable that holds the judge's key")
    parser.add_argument("--against", nargs="+", type=Path, metavar="DIR", help="the other side of --compare")
    args = parser.parse_intermixed_args()

    if args.overrides and not args.config:
        raise UserError(f"{args.overrides[0]} is an override, which needs --config")
    if args.judge_url and not args.predictions:
        raise UserError(
            "--judge-url goes with --predictions; with --config, set roles.judge and eval.judge=true"
        )
    if args.config:
        generate(args)
    elif args.predictions:
        score_file(args)
    elif args.compare:
        _compare(args)
    else:
        print(summaries.format_runs(args.table))


if __name__ == "__main__":
    run_command(main)
