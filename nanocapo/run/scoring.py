"""Score predictions against their questions. Nothing is generated here, so they may come from any system.

The metrics and the judge's prompt are in rewards.py; means and tables are in support/run/summaries.py.
"""

import asyncio
import math
import re
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

from tqdm import tqdm

from nanocapo.batcher import run_async
from nanocapo.config import Role
from nanocapo.data.files import column_name, read_table
from nanocapo.endpoint import Endpoint
from nanocapo.errors import PolicyFailure, ServiceError, UserError, warn
from nanocapo.records import Message, Task
from nanocapo.rewards import JUDGE_PROMPT_HASH, METRICS, Ask, exact_match, verdict
from nanocapo.run.scores import DIAGNOSTICS, Row, Summary, summarize
from nanocapo.storage import cache_folder, digest, read_json, write_json, write_rows

_JUDGE_TOKENS = 512  # unless the role sets max_tokens
_JUDGE_PATIENCE = 32  # failures in a row, after which a judge is taken to be down


def score_predictions(
    tasks: list[Task],
    predictions: list[dict[str, Any]],
    out: Path | None,
    judge: Role | None = None,
    setup: dict[str, Any] | None = None,
) -> Summary:
    """Write scores.jsonl and summary.json under `out`, if it is given, and return the summary."""
    by_id = _match(tasks, predictions)
    rows = [_score(task, by_id[str(task.id)]) for task in tasks]
    if judge:
        run_async(_add_verdicts(rows, judge))
        for dataset in {row["dataset"] for row in rows}:
            _leave_out_empties([row for row in rows if row["dataset"] == dataset])
    judged_by = {"model": judge.model, "prompt": JUDGE_PROMPT_HASH} if judge else None
    summary: Summary = summarize(rows) | {"judged_by": judged_by, "setup": setup or {}}

    if void := summary["unscored"]["void"]:
        warn(f"{void} of {len(rows)} questions are unscored, because a service failed in their episodes")
    if errors := [row["judge_error"] for row in rows if "judge_error" in row]:
        warn(f"{len(errors)} of {len(rows)} answers have no verdict: {errors[0]}")
    if out is not None:
        (out / "summary.json").unlink(missing_ok=True)  # never an old summary beside new scores
        write_rows(out / "scores.jsonl", rows)
        write_json(out / "summary.json", summary)
    return summary


def read_predictions(path: str, tasks: list[Task]) -> list[dict[str, Any]]:
    """Rows of id and prediction; or SQuAD's one object {id: text}, or HotpotQA's {"answer": {id: text}}."""
    stored = [row for _, row in read_table(path, verbatim=True)]
    rows = [{column_name(name): value for name, value in row.items()} for row in stored]
    if len(rows) == 1 and not {"id", "prediction"} & rows[0].keys():
        by_id = rows[0]["answer"] if isinstance(rows[0].get("answer"), dict) else stored[0]
        rows = [{"id": id, "prediction": text} for id, text in by_id.items()]

    # A spreadsheet writes 8443 as 8443.0 in a column that has a gap.
    answers = {task.id: task.answers for task in tasks}
    rounded = 0
    for row in rows:
        whole = re.fullmatch(r"\s*(-?\d+)\.0+\s*", str(row.get("prediction")))
        gold = answers.get(_text(row.get("id")), [])
        if whole and isinstance(row["prediction"], str) and not exact_match(row["prediction"], gold):
            row["prediction"] = whole[1]
            rounded += 1
    if rounded:
        warn(f"{path}: {rounded} predictions end in .0, and are read as whole numbers")
    return rows


def _match(tasks: list[Task], predictions: list[dict[str, Any]]) -> dict[str, dict[str, Any]]:
    if not tasks:
        raise UserError("there are no questions to score; check the questions file")
    for number, row in enumerate(predictions, 1):
        if row.get("id") is None or ("prediction" not in row and _status(row) != "void"):
            raise UserError(
                f"prediction {number} has the columns {list(row)[:10]}; give it an id and a prediction"
            )
    asked = Counter(str(task.id) for task in tasks)
    given = Counter(_text(row["id"]) for row in predictions)
    checks = [
        ([id for id in asked if asked[id] > 1], "questions share an id", "give each its own"),
        ([task.id for task in tasks if not task.answers], "questions have no gold answer", "add one"),
        ([id for id in given if given[id] > 1], "predictions have a duplicate id", "keep one of each"),
        ([id for id in given if id not in asked], "predictions have an unknown id", "check the questions"),
        ([id for id in asked if id not in given], "predictions are missing", 'add them, as "" if unanswered'),
    ]
    for ids, cause, fix in checks:
        if ids:
            more = f" and {len(ids) - 3} more" if len(ids) > 3 else ""
            raise UserError(f"{cause} ({', '.join(map(repr, ids[:3]))}{more}); {fix}")
    return dict(zip(given, predictions))


def _text(value: Any) -> str:
    """Spreadsheets and data frames turn the id or answer 7 into 7.0, and a gap into NaN."""
    if value is None or value != value:
        return ""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _status(row: dict[str, Any]) -> str:
    return _text(row.get("status")).strip().lower() or "ok"


def _score(task: Task, given: dict[str, Any]) -> Row:
    prediction = given.get("prediction")
    if isinstance(prediction, list | dict):
        raise UserError(f"the prediction for {task.id!r} is a {type(prediction).__name__}; give one text")
    row: Row = {
        "id": str(task.id),
        "dataset": task.dataset,
        "question": task.question,
        "answers": task.answers,
        "prediction": _text(prediction),
        "status": _status(given),
    }
    if row["status"] == "void":
        return row | dict.fromkeys(METRICS)
    said = row["prediction"]
    if task._is_cloze:
        said = said.replace(";", "; ")  # the metrics drop punctuation, which would join two spans in a word
    row |= {name: metric(said, task.answers) for name, metric in METRICS.items()}
    return row | {name: _number(given, name) for name in DIAGNOSTICS if name in given}


def _number(given: dict[str, Any], name: str) -> float | None:
    if _text(given[name]) == "":
        return None
    with suppress(TypeError, ValueError):
        if math.isfinite(number := float(given[name])):
            return number
    raise UserError(f"prediction {given['id']!r} has {name} {given[name]!r}; give a number or null")


def _leave_out_empties(rows: list[Row]) -> None:
    """Empty answers score 0 unasked. They must lose the share that the others lost, or the mean sinks."""
    scored = [row for row in rows if row["status"] != "void"]
    empty = [row for row in scored if not row["prediction"].strip()]
    failed = [row for row in scored if "judge_error" in row]
    if failed:
        share = len(failed) / (len(scored) - len(empty))
        for row in empty[: round(share * len(empty))]:
            row["judge"] = None


async def _add_verdicts(rows: list[Row], judge: Role) -> None:
    """Set each row's `judge` to 0, 1 or None, and its `judge_error` if the judge is why it is None."""
    if judge.served_by != "endpoint":
        raise UserError(
            "the judge of an evaluation is an endpoint; set roles.judge.url and roles.judge.model"
        )
    endpoint = Endpoint(judge)
    failures = 0  # since the judge last replied

    async def ask(messages: list[Message], schema: dict[str, Any] | None) -> str:
        nonlocal failures
        if failures >= _JUDGE_PATIENCE:
            raise ServiceError(f"not asked, after {_JUDGE_PATIENCE} failures in a row; check the judge")
        try:
            reply = await endpoint.chat(messages, schema=schema, max_tokens=judge.max_tokens or _JUDGE_TOKENS)
        except PolicyFailure:
            raise ServiceError("an answer does not fit the judge's context; serve a longer one") from None
        except ServiceError:
            failures += 1
            raise
        failures = 0
        return reply.text

    async def work() -> None:
        for row in queue:  # shared: each row goes to one worker
            case = row["question"], row["answers"], row["prediction"]
            key = digest(judge.url, judge.model, judge.temperature, JUDGE_PROMPT_HASH, case)
            path = cache_folder() / "verdicts" / key[:2] / f"{key}.json"
            try:
                row["judge"] = float(await _cached_verdict(path, ask, *case))
            except ServiceError as error:
                row["judge_error"] = str(error)
            progress.update()

    for row in rows:
        row["judge"] = None
    scored = [row for row in rows if row["status"] != "void"]
    queue = iter(scored)
    try:
        with tqdm(total=len(scored), desc="judge", disable=None, leave=False) as progress:
            await asyncio.gather(*(work() for _ in range(judge.concurrency)))
    finally:
        await endpoint.close()


async def _cached_verdict(path: Path, ask: Ask, question: str, answers: list[str], prediction: str) -> bool:
    """A file a verdict, so that runs can share the cache and a kill loses nothing."""
    with suppress(FileNotFoundError, UserError, KeyError):  # a damaged entry is asked again
        return bool(read_json(path)["correct"])
    correct = await verdict(ask, question, answers, prediction)
    write_json(path, {"correct": correct}, indent=None)
    return correct
