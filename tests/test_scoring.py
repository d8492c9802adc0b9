"""Summaries, intervals, the judge and comparisons, against values worked by hand; and evaluating again."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from common import HOME, call_main, train
from servers import STALL, error, openai_mock

from nanocapo import eval as eval_script
from nanocapo.config import Role
from nanocapo.errors import UserError
from nanocapo.records import Task, read_episodes
from nanocapo.run.scores import (
    compare,
    find_evaluations,
    format_comparison,
    format_runs,
    format_table,
    score_predictions,
    score_table,
    summarize,
)
from nanocapo.storage import lock_folder, read_json, read_rows, write_json, write_rows

TASKS = [Task(str(number), f"Question {number}?", ["New York"], "ab"[number // 3]) for number in range(4)]


def predictions(*texts):
    """None stands for a void episode."""
    rows = [{"id": number, "prediction": text} for number, text in enumerate(texts)]
    return [row | {"status": "void"} if row["prediction"] is None else row for row in rows]


def evaluation(folder, outcomes, tasks=TASKS, **options):
    """Score a run whose answers are right (1), wrong (0) or void (-)."""
    texts = [{"1": "New York", "0": "Rome", "-": None}[outcome] for outcome in outcomes]
    score_predictions(tasks, predictions(*texts), folder, **options)
    return folder


def candidate(request):
    return json.loads(request["messages"][-1]["content"])["candidate"]


def test_summary_by_hand(tmp_path):
    rows = predictions("new york", "York", "", "New York")
    for row, searches, found in zip(rows, [1, 2, 3, 6], [1, 0.5, None, None]):
        row |= {"searches": searches, "retrieval_recall": found}
    rows[2]["status"] = "malformed"
    summary = score_predictions(TASKS, rows[::-1], tmp_path, setup={"harness": "rag"})

    expected = {"n": 4, "em": 0.5, "f1": 2 / 3, "recall": 0.625, "span": 0.5, "searches": 3}
    assert {name: summary[name] for name in expected} == pytest.approx(expected)
    assert summary["retrieval_recall"] == summary["macro"]["retrieval_recall"] == 0.75
    assert [summary["datasets"][name]["em"] for name in "ab"] == pytest.approx([1 / 3, 1])
    assert summary["macro"]["em"] == pytest.approx(2 / 3)
    assert summary["statuses"] == {"malformed": 1, "ok": 3}
    assert summary["setup"] == {"harness": "rag"} and "judge" not in summary
    assert read_json(tmp_path / "summary.json") == summary
    assert [row["em"] for row in read_rows(tmp_path / "scores.jsonl")] == [1, 0, 0, 1]

    header, total, *parts = [
        line.split() for line in format_table(score_table({"run": summary})).splitlines()
    ]
    assert header == ["n", "em", "f1", "recall", "span", "retrieval_recall", "searches", "failed"]
    assert total[:3] == ["run", "4", "0.500"]
    assert [part[0] for part in parts] == ["a", "b", "macro"]


def test_void_episodes_are_counted_and_not_scored():
    summary = score_predictions(TASKS, predictions("New York", "Rome", None, None), None)
    assert (summary["n"], summary["em"], summary["unscored"]["void"]) == (4, 0.5, 2)
    assert summary["datasets"]["b"]["em"] is None
    assert "2 unscored (void)" in format_table(score_table({"run": summary}))


def test_a_lost_data_set_gives_no_macro_average():
    summary = score_predictions(TASKS, predictions("New York", "New York", "New York", None), None)
    assert summary["em"] == 1 and summary["macro"]["em"] is None


def test_a_judge_that_fails_on_one_data_set_leaves_the_others_alone():
    tasks = [Task(str(number), f"Question {number}?", ["Oz"], "ab"[number // 2]) for number in range(4)]
    with openai_mock("correct", 500) as mock:
        judge = Role(url=mock.url, model="m", retries=0, concurrency=1)
        summary = score_predictions(tasks, predictions("", "Oz", "Oz", "Oz"), None, judge)
    assert summary["datasets"]["a"]["judge"] == 0.5


def test_empty_answers_do_not_hide_that_most_verdicts_were_lost():
    tasks = [Task(str(number), f"Question {number}?", ["Oz"]) for number in range(10)]
    with openai_mock("correct", 500) as mock:
        judge = Role(url=mock.url, model="m", retries=0, concurrency=1)
        summary = score_predictions(tasks, predictions(*[""] * 6, *["Oz"] * 4), None, judge)
    assert (summary["unscored"]["judge"], summary["judge"], summary["em"]) == (3, None, 0.4)


def test_intervals_worked_by_hand():
    def summary(**datasets):
        rows = [{"dataset": name, "status": "ok", "em": em} for name in datasets for em in datasets[name]]
        return summarize(rows)

    values = [1.0] * 300 + [0.0] * 700
    half = 1.962 * (0.3 * 0.7 / 999) ** 0.5
    assert summary(a=values)["intervals"]["em"] == pytest.approx([0.3 - half, 0.3 + half], abs=1e-4)
    macro = summary(a=values, b=[1.0])["macro"]["intervals"]["em"]
    assert macro == pytest.approx([0.65 - half / 2, 0.65 + half / 2], abs=1e-4)
    assert summary(a=[0.0, 1.0])["intervals"]["em"] == [0, 1]


def read_predictions(rows, tasks, folder):
    (folder / "p.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return eval_script.read_predictions(str(folder / "p.jsonl"), tasks)


def test_numbers_from_a_spreadsheet_read_as_text(tmp_path):
    rows = [{"id": 7.0, "prediction": 1969.0, "answer_retrieved": True, "tokens": "12", "searches": ""}]
    [row] = read_predictions(rows, [Task("7", "When?", ["1969"])], tmp_path)
    assert [row[key] for key in rows[0]] == ["7", "1969", 1, 12, None]


@pytest.mark.parametrize(
    ("tasks", "rows", "message"),
    [
        (TASKS, predictions(*"abc"), r"missing \('3'\)"),
        (TASKS, predictions(*"abcde"), r"unknown id \('4'\)"),
        (TASKS, [*predictions(*"abcd"), {"id": "2", "prediction": "x"}], r"duplicate id \('2'\)"),
        (TASKS[:1], [{"id": 0, "answer": "x"}], "give it an id and a prediction"),
        (TASKS[:1], predictions(["x"]), "is a list"),
        (TASKS[:1], [{"id": 0, "prediction": "x", "tokens": "many"}], "tokens 'many'"),
        ([Task("0", "Why?", [])], predictions("x"), "no gold answer"),
    ],
)
def test_mistakes_are_named_and_write_nothing(tasks, rows, message, tmp_path):
    with pytest.raises(UserError, match=message):
        score_predictions(tasks, read_predictions(rows, tasks, tmp_path), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_finished_evaluation_asks_the_judge_afresh_and_keeps_the_old_scores(tmp_path):
    rows = predictions("NYC", "Rome", "", None)
    with openai_mock(lambda request: "correct" if candidate(request) == "NYC" else "incorrect") as mock:
        judge = Role(url=mock.url, model="m")
        summary = score_predictions(TASKS, rows, tmp_path, judge)
        assert (summary["judge"], summary["em"]) == (pytest.approx(1 / 3), 0)
        assert sorted(map(candidate, mock.requests)) == ["NYC", "Rome"]
        mock.script = ["incorrect"]  # other weights, under the same name
        assert score_predictions(TASKS, rows, tmp_path, judge)["judge"] == 0
    assert read_json(tmp_path / "replaced.1/summary.json") == summary


@pytest.mark.parametrize("fault", [429, 500, None, STALL, "Hmm.", error(400, "context length")])
def test_a_failed_verdict_is_counted_and_asked_again_later(fault, tmp_path):
    rows = predictions("NYC", "NYC", "NYC", "NYC")
    with openai_mock("correct", "correct", "correct", fault) as mock:
        judge = Role(url=mock.url, model="m", retries=0, concurrency=1, timeout=2)
        summary = score_predictions(TASKS, rows, tmp_path, judge)
        assert (summary["judge"], summary["unscored"]["judge"]) == (1, 1)
        last = read_rows(tmp_path / "scores.jsonl")[-1]
        assert (last["judge"], last["em"]) == (None, 0) and last["judge_error"]

        mock.script = ["incorrect"]
        summary = score_predictions(TASKS, rows, tmp_path, judge)
        assert (summary["judge"], summary["unscored"]["judge"]) == (0.75, 0)


def test_a_judge_that_is_down_is_given_up_on(capsys):
    tasks = [Task(str(number), f"Question {number}?", ["x"]) for number in range(100)]
    with openai_mock(500) as mock:
        judge = Role(url=mock.url, model="m", retries=0, concurrency=1)
        summary = score_predictions(tasks, predictions(*"x" * 100), None, judge)
    assert (summary["judge"], summary["unscored"]["judge"], len(mock.requests)) == (None, 100, 32)
    assert "HTTP 500" in capsys.readouterr().err


def test_stages_follow_the_config(tmp_path):
    (tmp_path / "config.yaml").write_text("model: tiny\nstages:\n  warm: {}\n  rl: {}\n")
    warm = evaluation(tmp_path / "warm/eval", "1000")
    with pytest.raises(UserError, match="rl/eval has not been scored"):
        compare([tmp_path], [warm])
    rl = evaluation(tmp_path / "rl/eval", "1110")
    assert list(find_evaluations(tmp_path).values()) == [warm, rl]
    assert list(find_evaluations(rl).values()) == list(find_evaluations(rl.parent).values()) == [rl]
    assert compare([tmp_path], [tmp_path / "warm"])["measures"]["em"]["difference"] == 0.5
    with pytest.raises(UserError, match="no summary"):
        find_evaluations(tmp_path / "absent")


def test_seeds_are_averaged_and_questions_paired(tmp_path):
    ours = [evaluation(tmp_path / "a", "1101"), evaluation(tmp_path / "b", "011-")]
    theirs = [evaluation(tmp_path / "c", "0100", tasks=TASKS[::-1])]
    result = compare(ours, theirs)
    em = result["measures"]["em"]  # over the first three: [0.5, 1, 0.5] against [0, 1, 0]
    assert [em["questions"], *em["means"][1], em["difference"]] == pytest.approx([3, 1 / 3, 1 / 3])
    assert em["interval"] == pytest.approx([1 / 3 - 4.303 / 6, 1 / 3 + 4.303 / 6], abs=1e-3)  # t, and s / √3
    assert "+0.333" in format_comparison(ours, theirs) and not result["warnings"]
    with pytest.raises(UserError, match="named twice"):
        compare(ours, ours[:1])


def test_different_questions_are_refused(tmp_path):
    ours = evaluation(tmp_path / "a", "1111")
    reworded = [Task(task.id, "Another?", task.answers) for task in TASKS]
    for outcomes, tasks in (("111", TASKS[:3]), ("1111", reworded)):
        with pytest.raises(UserError, match="different questions"):
            compare([ours], [evaluation(tmp_path / "b", outcomes, tasks)])


def test_different_judges_are_refused(tmp_path):
    with openai_mock("correct") as mock:
        one, two = (evaluation(tmp_path / m, "1111", judge=Role(url=mock.url, model=m)) for m in "xy")
    with pytest.raises(UserError, match="different judges"):
        compare([one], [two])
    result = compare([one], [evaluation(tmp_path / "unjudged", "1111")])
    assert "judge" not in result["measures"]


@pytest.mark.parametrize(("key", "flagged"), [("retriever", True), ("budget", True), ("harness", False)])
def test_a_different_retriever_or_budget_is_flagged(key, flagged, tmp_path):
    one, two = (evaluation(tmp_path / name, "1111", setup={key: {"name": name}}) for name in "ab")
    assert (f"warning: the runs differ in {key}" in format_comparison([one], [two])) == flagged


def test_a_policy_that_never_searched_has_no_other_retriever(tmp_path):
    searched = evaluation(tmp_path / "a", "1111", setup={"retriever": {"kind": "bm25"}})
    guessed = evaluation(tmp_path / "b", "1000", setup={"retriever": None})
    assert compare([searched], [guessed])["warnings"] == []
    assert "differ in retriever" in compare([searched], [evaluation(tmp_path / "c", "1000")])["warnings"][0]


def test_a_run_that_lost_most_questions_gives_no_difference(tmp_path):
    wrong = [evaluation(tmp_path / "wrong", "0000")]
    assert compare([evaluation(tmp_path / "half", "11--")], wrong)["measures"]["em"]["difference"] == 1
    with pytest.raises(UserError, match="too few questions"):
        compare([evaluation(tmp_path / "most", "1---")], wrong)


def test_scoring_a_file_needs_no_torch_and_a_reader_that_has_gone_is_no_error(tmp_path):
    (tmp_path / "q.csv").write_text("id,question,answer\n1,Capital?,Rome\n")
    (tmp_path / "p.csv").write_text("id,prediction\n1,Rome\n")
    reading, writing = os.pipe()
    os.close(reading)
    program = "import runpy, sys; sys.modules['torch'] = None; runpy.run_path('eval.py', run_name='__main__')"
    arguments = ["--questions", tmp_path / "q.csv", "--predictions", tmp_path / "p.csv", "--out", tmp_path]
    command = [sys.executable, "-c", program, *arguments]
    assert subprocess.run(command, cwd=HOME, stdout=writing, stderr=subprocess.PIPE).stderr == b""
    os.close(writing)
    assert read_json(tmp_path / "summary.json")["em"] == 1


@pytest.fixture
def ask_endpoint(tmp_path):
    """Runs eval.py on two questions, and gives the predictions and the number of requests."""
    (tmp_path / "q.csv").write_text("question,answer\nFrance?,Paris\nItaly?,Rome\n")
    (tmp_path / "model").mkdir()
    (tmp_path / "model/pytorch_model.bin").write_text("weights")
    (tmp_path / "h.py").write_text(
        "async def h(question, env):\n"
        "    return (await env.chat([{'role': 'user', 'content': question}])).text\n"
    )
    (tmp_path / "c.yaml").write_text(
        f"model: {tmp_path}/model\nharness: {tmp_path}/h.py:h\ndata: {{test: {tmp_path}/q.csv}}\n"
    )

    def run(*script, overrides=()):
        mock.script[:], mock.requests[:] = script, []
        role = f"roles.agent={{url: '{mock.url}', model: m, retries: 0, concurrency: 1}}"
        call_main(eval_script, "--config", tmp_path / "c.yaml", role, *overrides, "--out", tmp_path / "e")
        return sorted(row["prediction"] for row in read_rows(tmp_path / "e/scores.jsonl")), len(mock.requests)

    with openai_mock("") as mock:
        yield run


def test_only_an_unfinished_evaluation_keeps_its_predictions(ask_endpoint, tmp_path):
    assert ask_endpoint("old", 500) == (["", "old"], 2)
    assert ask_endpoint("new") == (["new", "old"], 1)
    assert ask_endpoint("newer") == (["newer", "newer"], 2)
    assert [episode.answer for episode in read_episodes(tmp_path / "e/episodes")] == ["newer", "newer"]
    [earlier] = tmp_path.glob("e/replaced.*/predictions.jsonl")
    assert sorted(row["prediction"] for row in read_rows(earlier)) == ["new", "old"]


@pytest.mark.parametrize("change", ["model/pytorch_model.bin", "model/chat_template.jinja", "h.py"])
def test_an_interrupted_evaluation_starts_afresh_once_a_file_has_changed(change, ask_endpoint, tmp_path):
    ask_endpoint("old", 500)
    with (tmp_path / change).open("a") as file:
        file.write("\n")
    assert ask_endpoint("new") == (["new", "new"], 2)


def test_so_does_one_with_other_settings_or_questions_or_from_an_earlier_release(ask_endpoint, tmp_path):
    ask_endpoint("old", 500)
    (tmp_path / "q.csv").write_text("question,answer\nPeru?,Lima\nChad?,N'Djamena\n")
    assert ask_endpoint("edited", 500) == (["", "edited"], 2)
    assert ask_endpoint("other", 500, overrides=["budget.reply=9"]) == (["", "other"], 2)
    write_json(tmp_path / "e/generation.json", {"model": ["0123456789abcdef"], "seed": 0})
    assert ask_endpoint("new") == (["new", "new"], 2)


def test_predictions_from_elsewhere_are_left_alone(ask_endpoint, tmp_path):
    write_rows(tmp_path / "e/predictions.jsonl", [{"id": "1"}])
    with pytest.raises(UserError, match="from elsewhere"):
        ask_endpoint("new")


def test_a_second_command_on_one_output_is_refused(ask_endpoint, tmp_path):
    (tmp_path / "p.json").write_text('{"0": "Paris", "1": "Rome"}')
    arguments = ["--questions", tmp_path / "q.csv", "--predictions", tmp_path / "p.json"]
    with lock_folder(tmp_path / "e"):
        with pytest.raises(UserError, match="another run is writing"):
            ask_endpoint("x")
        with pytest.raises(UserError, match="another run is writing"):
            call_main(eval_script, *arguments, "--out", tmp_path / "e")
    assert [path.name for path in (tmp_path / "e").glob("[!.]*")] == []


def test_columns_can_be_named_when_scoring_a_file(tmp_path):
    (tmp_path / "q.csv").write_text("riddle,key\nCapital?,Rome\n")
    (tmp_path / "p.json").write_text('{"0": "rome"}')
    arguments = ["--questions", tmp_path / "q.csv", "--predictions", tmp_path / "p.json", "--out", tmp_path]
    call_main(eval_script, *arguments, "data.columns.question=riddle", "data.columns.answers=key")
    assert read_json(tmp_path / "summary.json")["em"] == 1
    with pytest.raises(UserError, match="seed=1 needs --config"):
        call_main(eval_script, *arguments, "seed=1")


def test_stored_predictions_are_scored_by_todays_rules(tmp_path):
    new = evaluation(tmp_path / "new", "1110")
    old = shutil.copytree(new, tmp_path / "old")
    write_rows(old / "scores.jsonl", [row | {"em": 0.0} for row in read_rows(old / "scores.jsonl")])
    write_json(old / "summary.json", read_json(old / "summary.json") | {"em": 0.0})
    assert compare([new], [old])["measures"]["em"]["difference"] == 0
    assert format_runs([old]).splitlines()[1].split()[2] == "0.750"


def test_evidence_that_two_releases_matched_is_not_compared(tmp_path):
    for name, rules, found in (("old", {}, 0), ("new", {"evidence_rules": 2}, 1)):
        rows = [row | {"answer_retrieved": found} for row in predictions(*"abcd")]
        score_predictions(TASKS, rows, tmp_path / name, setup={"harness": "rag"} | rules)
    assert list(compare([tmp_path / "new"], [tmp_path / "old"])["measures"]) == ["em", "f1", "recall", "span"]
    assert "do not compare" in format_runs([tmp_path / "new", tmp_path / "old"])


@pytest.fixture
def tiny_config(tmp_path):
    """Twelve questions with no ids, of which a quarter are held out."""
    (tmp_path / "q.csv").write_text("question,answer\n" + "".join(f"Who is {n}?,{n}\n" for n in range(12)))
    (tmp_path / "c.yaml").write_text(
        f"{{model: tiny, out: {tmp_path}/run, harness: direct, budget: {{reply: 4}}, precision: fp32,"
        f" steps: 1, batch_size: 9, group_size: 2, data: {{train: {tmp_path}/q.csv, split: {{test: 0.25}}}}}}"
    )
    return tmp_path / "c.yaml"


def test_a_temperature_on_the_command_line_acts(tiny_config, tmp_path):
    def replies(*overrides):
        call_main(eval_script, "--config", tiny_config, *overrides, "--out", tmp_path / "e")
        return [episode.calls[0].sampled_ids for episode in read_episodes(tmp_path / "e/episodes")]

    greedy = replies()
    assert greedy == replies("seed=1", "sampling.temperature=0")
    assert greedy != replies("sampling.temperature=1.5") != replies("sampling={temperature: 1.5}", "seed=1")
    assert read_json(tmp_path / "e/summary.json")["setup"]["temperature"] == 1.5
    with pytest.raises(UserError, match=r"set sampling\.temperature"):
        replies("roles.agent.temperature=1.5")


def test_a_split_is_evaluated_on_the_questions_that_the_run_held_out(tiny_config, tmp_path):
    def asked(*rows, overrides=()):
        (tmp_path / "q.csv").write_text("\n".join([header, *rows]))
        call_main(eval_script, "--config", tiny_config, *overrides, "--out", tmp_path / "e")
        return {row["id"]: row["question"] for row in read_rows(tmp_path / "e/scores.jsonl")}

    train(tiny_config, "loss.entropy=0.01")
    held_out = {row["id"]: row["question"] for row in read_rows(tmp_path / "run/rl/eval/scores.jsonl")}
    header, *rows = (tmp_path / "q.csv").read_text().splitlines()
    more = [f"Where is {n}?,{n}" for n in range(12)]
    assert asked(*more, *rows) == asked(*rows, overrides=["data.seed=5"]) == held_out
    assert (
        asked(*more, *rows, overrides=[f"out={tmp_path}/other", f"model={tmp_path}/run/rl/model"]) == held_out
    )
    with pytest.raises(UserError, match="has moved or gone"):
        asked(*more)

    shutil.rmtree(tmp_path / "run/rl/eval")  # as in a stopped run, only the ids are left
    assert asked(*rows, *more) == held_out
    with pytest.raises(UserError, match="has moved or gone"):
        asked(more[0], *rows)


def test_a_stopped_run_is_scored_at_its_latest_checkpoint(smoke_run, tmp_path, capsys):
    def resolve(*overrides, stage=None):
        config, _ = eval_script.resolve("smoke", [f"out={run}", *overrides], stage)
        return config.model.removeprefix(f"{run}/"), config.roles["researcher"].model

    run = shutil.copytree(smoke_run, tmp_path / "run")
    assert resolve() == ("rl/model", "stage:warm")
    shutil.copytree(run / "rl/checkpoints/step-000004", run / "rl/checkpoints/step-000006")  # more steps
    assert resolve() == ("rl/checkpoints/step-000006", "stage:warm")
    assert "its latest checkpoint, step-000006" in capsys.readouterr().out
    assert resolve(f"model={run}/rl/checkpoints/step-000004") == ("rl/checkpoints/step-000004", "stage:warm")

    for gone in ("rl/model", "rl/checkpoints", "warm/model"):
        shutil.rmtree(run / gone)
    [checkpoint] = run.glob("warm/checkpoints/step-*")
    assert resolve() == resolve(f"model={checkpoint}") == (f"warm/checkpoints/{checkpoint.name}", "tiny")
    shutil.rmtree(checkpoint)
    for stage in (None, "warm"):  # never the untrained model
        with pytest.raises(UserError, match="has no model or checkpoint"):
            resolve(stage=stage)
