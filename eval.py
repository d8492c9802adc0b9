"""Evaluate: generate predictions, score them, compare runs.

    [python | torchrun ...] eval.py --config FILE [key.sub=value ...] [--stage NAME] [--out DIR]
    python eval.py --questions Q --predictions P --out DIR [--judge-url URL --judge-model NAME]
    python eval.py --compare DIR... --against DIR...
    python eval.py --table DIR...

Start at `evaluate`. To add a metric, see METRICS in nanocapo/rewards.py.
What needs torch is imported on use, so that scoring a file starts at once.
"""

import argparse
import itertools
import re
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import FiniteFloat, TypeAdapter, ValidationError
from tqdm import tqdm

from nanocapo.config import (
    DEFAULT_ROLES,
    SAVED_SETTINGS,
    Config,
    Role,
    Split,
    Stages,
    is_trained_model,
    load_settings,
    load_stages,
    stage_folder,
    stage_named,
)
from nanocapo.data import corpus_of, load_data
from nanocapo.data.files import column_name, read_table
from nanocapo.data.layouts import read_tasks
from nanocapo.errors import ServiceError, UserError, run_command, warn
from nanocapo.plugins import as_trained, plug_files
from nanocapo.records import Episode, Task, read_episodes, write_episodes
from nanocapo.rewards import exact_match, holds_answer, share_found
from nanocapo.run import scores
from nanocapo.run.scores import Row, Summary
from nanocapo.storage import (
    digest,
    file_stamps,
    lock_folder,
    read_json,
    read_rows,
    write_json,
    write_rows,
)

if TYPE_CHECKING:
    from nanocapo.runtime import Runtime

# The settings that decide a prediction, and what an evaluation keeps in its folder.
GENERATION = {"model", "template", "data", "retriever", "roles", "budget", "harness", "precision", "seed"}
FILES = ["summary.json", "predictions.jsonl", "scores.jsonl", "verdicts.jsonl", "episodes", "generation.json"]
NUMBER: TypeAdapter[float] = TypeAdapter(FiniteFloat)


def evaluate(
    runtime: "Runtime",
    tasks: Sequence[Task],
    out: Path | str | None = None,
    resume: bool = False,
    greedy: bool = True,
) -> Summary:
    """Predict, greedily or at `sampling.temperature`, and score. `out` gets the predictions batch by batch.

    `resume` finishes an interrupted evaluation in `out`. It needs a model that is just as its files have it.
    """
    from nanocapo import distributed
    from nanocapo.rollout import rollout

    config = runtime.config
    folder = Path(out) if out and distributed.is_main() else None
    temperature = 0.0 if greedy else config.sampling.temperature
    rows = distributed.broadcast_from_main(
        lambda: begin(folder, config, tasks, temperature, resume) if folder else {}
    )
    done = {id for id in rows if rows[id]["status"] != "void"}
    todo = [task for task in tasks if task.id not in done]
    runtime.outages.retried = set(rows)

    size = config.memory.episodes * distributed.world_size()
    starts = range(0, len(todo), size)
    for start in tqdm(starts, desc="eval", leave=False, disable=not distributed.is_main() or None):
        batch = todo[start : start + size]
        episodes = rollout(runtime, batch, key=("eval", batch[0].id), greedy=greedy, score=False)
        for task, episode in zip(batch, episodes):
            rows[task.id] = prediction_row(task, episode)
        if folder:
            name = digest([task.id for task in batch])
            write_episodes(folder / "episodes" / f"batch-{name}.jsonl", episodes)
            write_rows(folder / "predictions.jsonl", rows.values())

    def score() -> Summary:
        predictions = list(rows.values())
        setup = config.model_dump(mode="json", include={"harness", "budget"})
        searched = any(row["searches"] for row in predictions)
        retriever = runtime.retriever.identity if searched else None
        setup.update(retriever=retriever, temperature=temperature, evidence_rules=scores.EVIDENCE_RULES)
        setup["frozen_roles"] = bool(runtime.frozen_models)
        judge = config.roles["judge"] if config.eval.judge else None
        return scores.score_predictions(tasks, predictions, folder, judge, setup)

    return distributed.broadcast_from_main(score)


def prediction_row(task: Task, episode: Episode) -> Row:
    labelled = task.supporting_ids or task.supporting_titles
    return {
        "id": task.id,
        "prediction": episode.answer,
        "status": episode.status,
        "searches": len(episode.searches),
        "tokens": sum(call.reply_tokens for call in episode.calls),
        "retrieval_recall": share_found(task, episode.passages) if labelled else None,
        "answer_retrieved": int(holds_answer(task, episode.passages)),
    }


def begin(
    out: Path, config: Config, tasks: Sequence[Task], temperature: float, resume: bool
) -> dict[str, Row]:
    """The predictions to keep, by id: none, unless this same evaluation was interrupted in `out`."""
    file = out / "generation.json"
    earlier = read_json(file) if file.exists() else None
    if not earlier and any((out / name).exists() for name in ("predictions.jsonl", "episodes")):
        raise UserError(f"{out} holds predictions or episodes from elsewhere; choose another --out")
    record = config.model_dump(mode="json", include=GENERATION, exclude={"roles": {"judge"}})
    record["temperature"] = temperature
    if resume:
        record["inputs"] = digest(tasks, file_stamps(input_files(config)))
        if earlier == record and not scores.is_scored(out):
            print(f"finishing the evaluation in {out}; remove that folder to start afresh")
            return {row["id"]: row for row in read_rows(out / "predictions.jsonl")}
    scores.set_aside(out, FILES)
    write_json(file, record)
    return {}


def input_files(config: Config) -> list[Path]:
    """Those of the plug-ins, the models and the corpus. Once one is written to, it is another evaluation."""
    files = list(itertools.chain(*plug_files(config).values()))
    names = [config.model, config.retriever.encoder, config.retriever.reranker, *corpus_of(config.data)]
    names += [role.model for role in config.roles.values() if not role.url]
    return files + [Path(name).expanduser() for name in names if name]


def validate(runtime: "Runtime", tasks: Sequence[Task]) -> dict[str, float]:
    """The metrics of a periodic evaluation. An outage gives none, and must not cost the step's checkpoint."""
    try:
        summary = evaluate(runtime, tasks)
    except ServiceError as error:
        warn(f"this step has no validation scores: {error}")
        return {}
    row = {f"valid/{name}": summary[name] for name in scores.HEADLINE if summary.get(name) is not None}
    return row | {"valid_questions": len(tasks)}


def has_test(config: Config) -> bool:
    return bool(config.data.test or config.data.split.test)


def score_stage(folder: Path, config: Config) -> None:
    """Score a trained stage on `data.test`, once, from its saved model as a user would load it."""
    from nanocapo import cpu, distributed
    from nanocapo.run.folders import MAY_CHANGE
    from nanocapo.run.report import write_report
    from nanocapo.runtime import Runtime

    cpu.release_memory()
    out = folder / "eval"
    is_scored = distributed.broadcast_from_main(lambda: scores.is_scored(out))
    if has_test(config) and not is_scored:
        present = {key: getattr(config, key) for key in MAY_CHANGE}
        saved = load_settings(folder / "model").model_copy(update=present)
        tasks = held_out_questions(config, folder)
        with lock_folder(out) if distributed.is_main() else nullcontext():
            evaluate(Runtime(saved), tasks, out, resume=True)
        cpu.release_memory()
    distributed.broadcast_from_main(lambda: write_report(folder.parent))


def score_start(folder: Path, stages: Stages) -> None:
    """Before a stage's first step, score its starting model, unless the stage before was scored alike."""
    from nanocapo import cpu, distributed
    from nanocapo.run.folders import has_trained
    from nanocapo.runtime import Runtime

    config = stages[folder.name]
    out = scores.start_evaluation(folder, stages)
    is_wanted = config.eval.start and has_test(config) and out.parent == folder
    if is_wanted and not distributed.broadcast_from_main(lambda: has_trained(folder)):
        evaluate(Runtime(config), load_data(config.data, config.retriever).test, out, resume=True)
        cpu.release_memory()


def held_out_questions(config: Config, stage: Path) -> list[Task]:
    """The test questions. Under `data.split`, those that the stage held out, even if the file has changed."""
    data = load_data(config.data, config.retriever)
    file = stage / "questions.json"
    if not (config.data.split.test and file.exists()):
        return data.test
    stored = read_json(file)
    same_train = stored.get("train_hash") == digest(sorted(task.question for task in data.train))
    same_test = stored["test"] == [task.id for task in data.test]
    if same_train or same_test:
        return data.test

    unsplit = config.data.model_copy(update={"split": Split(), "sample": None})
    data = load_data(unsplit, config.retriever)
    by_id = {task.id: task for task in data.train + data.test}
    by_text = {task.question: task for task in data.train + data.test}
    # An id may be a row's number, which an edit moves. So a question's text decides, where that was kept.
    texts = {row["id"]: row["question"] for row in read_rows(stage / "eval/scores.jsonl")}
    trained = set()
    if not texts:
        for file in stage.parent.glob("*/episodes/*.jsonl"):
            trained |= {episode.question for episode in read_episodes(file)}
    tasks = []
    for id in stored["test"]:
        task = by_text.get(texts[id]) if id in texts else by_id.get(id.removeprefix("held-out/"))
        if not task or task.question in trained:
            raise UserError(f"question {id!r}, which {stage} held out, has moved or gone; restore its file")
        tasks.append(replace(task, id=id))
    return tasks


def latest_weights(stage: Path) -> Path | None:
    """A stage's trained model or, if the stage was stopped, its latest checkpoint."""
    model = stage / "model"
    checkpoint = max(stage.glob("checkpoints/step-*"), default=None)
    step = int(checkpoint.name.removeprefix("step-")) if checkpoint else 0
    # A finished stage may have been given more steps since.
    if model.exists() and load_settings(model).steps >= step:
        return model
    return checkpoint


def resolve(file: str, overrides: Sequence[str], stage: str | None) -> tuple[Config, Path]:
    """The settings to run, and the folder of the stage that they belong to.

    The model is the one that `model=` names, else the stage's latest, else its starting one.
    A trained model runs with the roles, harness and budgets that it was trained with; overrides still win.
    """
    stages = load_stages(file, overrides)
    name = stage or list(stages)[-1]
    if name not in stages:
        raise UserError(f"there is no stage {name}; choose from {', '.join(stages)}")
    config = stages[name]
    run = Path(config.out)
    folder = run / name
    named = [text.removeprefix("model=") for text in overrides if text.startswith("model=")]
    before = stage_named(config.model)
    if named:
        config.model = named[-1]
    elif weights := latest_weights(folder):
        config.model = str(weights)
        if weights.name != "model":
            print(f"stage {name} is unfinished, so this scores its latest checkpoint, {weights.name}")
    elif before and not stage and any(run.glob("*/checkpoints/step-*")):
        print(f"stage {name} has saved no weights, so this scores stage {before}")
        return resolve(file, [*overrides, f"stages.{name}=null"], None)
    elif before or (folder / "episodes").exists():
        raise UserError(f"{folder} has no model or checkpoint; train it, or name a model with model=NAME")

    earlier = stage_named(config.model)
    model = run / earlier / "model" if earlier else Path(config.model)
    if not is_trained_model(model):
        return config, folder
    plain = [text.removeprefix(f"stages.{name}.") for text in overrides]
    plain = [text for text in plain if not text.startswith(("stages.", "model="))]
    saved = load_settings(model, plain)
    if saved.data.split.test and saved.data.train == config.data.train:
        folder = stage_folder(model)  # it knows which of these questions the model has not seen
    for key in ("harness", "budget", "template"):
        if getattr(saved, key) != getattr(config, key):
            warn(f"using the {key} that was saved with {model}; for the config's, pass {key}=...")
    saved = as_trained(saved, overrides)
    if "judge" in config.roles:
        saved.roles["judge"] = config.roles["judge"]
    for key in ("model", "out", "harness", "budget", "template", "roles"):
        setattr(config, key, getattr(saved, key))
    return config, folder


def generate(args: argparse.Namespace) -> None:
    from nanocapo import cpu, distributed
    from nanocapo.runtime import Runtime

    cpu.tune_memory()  # first, since a plug-in may make a tensor as it is imported
    # The config's temperature is for training, so only one on the command line acts. RL's checks refuse 0.
    overrides = [text for text in args.overrides if not re.search(r"sampling\.temperature=[0.]+$", text)]
    greedy = not any(re.match(r"(stages\.[^.]+\.)?sampling\W+temperature", text) for text in overrides)
    config, folder = resolve(args.config, overrides, args.stage)
    for name, role in config.roles.items():
        if role.served_by == "policy" and any(f"roles.{name}.temperature=" in text for text in overrides):
            raise UserError(f"the policy serves the role {name}; set sampling.temperature instead")
        if not greedy and role.served_by != "policy" and DEFAULT_ROLES.get(name) == "policy":
            role.temperature = config.sampling.temperature  # another model stands in for the policy

    tasks = held_out_questions(config, folder)
    if not tasks:
        raise UserError("there are no test questions; set data.test")
    settings = config.model_dump(include=GENERATION if greedy else GENERATION | {"sampling"})
    out = args.out or folder / f"eval-{digest(settings)[:8]}"
    with distributed.joined(config.device), lock_folder(out) if distributed.is_main() else nullcontext():
        summary = evaluate(Runtime(config), tasks, out, resume=True, greedy=greedy)
        if distributed.is_main():
            print(f"model: {config.model}")
            print_summary(summary, out)


def read_predictions(path: str, tasks: Sequence[Task], left_out: Sequence[str] = ()) -> list[Row]:
    """Rows of id and prediction; or SQuAD's one object {id: text}, or HotpotQA's {"answer": {id: text}}."""
    stored = [row for _, row in read_table(path, verbatim=True)]
    rows = []
    for row in stored:
        rows.append({column_name(name): row[name] for name in row})
    if len(rows) == 1 and not {"id", "prediction"} & set(rows[0]):
        by_id = rows[0].get("answer")
        if not isinstance(by_id, dict):
            by_id = stored[0]
        rows = [{"id": id, "prediction": text} for id, text in by_id.items()]

    answers = {task.id: task.answers for task in tasks}
    kept = {}
    for number, row in enumerate(rows, 1):
        where = f"{path}: prediction {number}"
        id = as_text(row.get("id"))
        status = as_text(row.get("status")).strip().lower() or "ok"
        if not id or ("prediction" not in row and status != "void"):
            raise UserError(f"{where} has the columns {list(row)[:10]}; give it an id and a prediction")
        if isinstance(row.get("prediction"), list | dict):
            raise UserError(f"{where} is a list or an object; give one text")
        if id in left_out and id not in answers:
            continue
        if id in kept or id not in answers:
            kind = "a duplicate" if id in kept else "an unknown"
            raise UserError(f"{where} has {kind} id ({id!r}); give one for each question")
        said = as_text(row.get("prediction"))
        # A spreadsheet writes 8443 as 8443.0 in a column that has a gap.
        whole = re.fullmatch(r"\s*(-?\d+)\.0+\s*", said)
        if whole and not exact_match(said, answers[id]):
            said = whole[1]
        for name in row.keys() & scores.DIAGNOSTICS:
            value = row[name]
            try:
                row[name] = NUMBER.validate_python(value) if as_text(value) else None
            except ValidationError:
                raise UserError(f"{where} has {name} {value!r}; give a number or null") from None
        kept[id] = row | {"id": id, "prediction": said, "status": status}
    if missing := [id for id in answers if id not in kept]:
        raise UserError(f'{len(missing)} predictions are missing ({missing[0]!r}); write "" for no answer')
    return list(kept.values())


def as_text(value: Any) -> str:
    """Spreadsheets and data frames turn the id or answer 7 into 7.0, and a gap into NaN."""
    if value is None or value != value:
        return ""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return str(value)


def score_file(args: argparse.Namespace) -> None:
    if not (args.questions and args.out):
        raise UserError("--predictions needs --questions and --out")
    if bool(args.judge_url) != bool(args.judge_model):
        raise UserError("a judge needs both --judge-url and --judge-model")
    own_predictions = Path(args.predictions).resolve().parent == args.out.resolve()
    if (args.out / "generation.json").exists() and not own_predictions:
        raise UserError(f"{args.out} holds the scores of other predictions; choose another --out")
    judge = None
    if args.judge_url:
        judge = Role(url=args.judge_url, model=args.judge_model, api_key_env=args.judge_key_env)
    columns = dict(override.removeprefix("data.columns.").split("=", 1) for override in args.overrides)
    left_out: list[str] = []  # ids of questions with no answer
    tasks = read_tasks(args.questions, columns, own_ids=True, left_out=left_out)
    predictions = read_predictions(args.predictions, tasks, left_out)
    with lock_folder(args.out):
        summary = scores.score_predictions(tasks, predictions, args.out, judge)
    print_summary(summary, args.out)


def print_summary(summary: Summary, out: Path) -> None:
    table = scores.score_table({out.name: summary})
    print(scores.format_table(table))
    print(f"saved in {out}")
    if summary["em"] is None or summary.get("judge", 0) is None:
        raise ServiceError("a service failed on most questions; fix it and run this again")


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

    for override in args.overrides:
        if not (args.config or (args.predictions and re.match(r"data\.columns\.\w+=", override))):
            raise UserError(f"{override} needs --config; --predictions takes only data.columns.KEY=NAME")
    if args.judge_url and not args.predictions:
        raise UserError("--judge-url goes with --predictions; with --config, set roles.judge and eval.judge")
    if bool(args.compare) != bool(args.against):
        raise UserError("a comparison has two sides; write --compare DIR... --against DIR...")
    for pattern in (f"model/{SAVED_SETTINGS}", f"*/model/{SAVED_SETTINGS}"):
        if args.out and any(args.out.glob(pattern)):
            raise UserError(f"{args.out} is a run or a stage, whose scores these would hide; choose another")

    if args.config:
        generate(args)
    elif args.predictions:
        score_file(args)
    elif args.compare:
        print(scores.format_comparison(args.compare, args.against))
    else:
        print(scores.format_runs(args.table))


if __name__ == "__main__":
    run_command(main)
