"""Demonstrations: scripted, from another model, from MaskSearch's team, and from the model in training."""

from dataclasses import replace

import pytest
from common import TASK, make_config, metrics, play_script, save_random_model, train
from servers import completion, openai_mock

from nanocapo.actions import tool_call
from nanocapo.data import load_data
from nanocapo.errors import ServiceError, UserError
from nanocapo.records import read_episodes, write_episodes
from nanocapo.rollout import rollout
from nanocapo.runtime import Runtime
from nanocapo.sft import Demonstrations, load_teacher


def demonstrate(tasks=None, teacher="scripted", **settings):
    config = make_config(demonstrations={"teacher": teacher}, **settings)
    tasks = tasks or load_data(config.data).train[:12]
    return tasks, rollout(Runtime(config), tasks, "key", teacher=load_teacher(config))


@pytest.mark.parametrize(
    "harness",
    [{"name": "search"}, *({"name": "central", "researcher": mode} for mode in ("agent", "read", "lookup"))],
)
def test_scripted_demonstrations_follow_the_evidence_through_the_real_harness(harness):
    tasks, episodes = demonstrate(harness=harness | {"k": 1}, roles={"researcher": "policy"})
    assert {len(task.supporting_ids) for task in tasks} == {1, 2, 3}
    for task, episode in zip(tasks, episodes):
        assert [search.passages[0].id for search in episode.searches] == task.supporting_ids
        assert episode.reward == 1


@pytest.mark.parametrize("mode", ["agent", "read"])
def test_a_scripted_researcher_reports_only_what_it_was_shown(mode):
    harness = {"name": "central", "researcher": mode, "k": 1}
    _, episodes = demonstrate(harness=harness, roles={"researcher": "policy"})
    reports = [call for e in episodes for call in e.calls if call.role == "researcher" and not call.actions]
    assert len(reports) > len(episodes)
    for call in reports:
        assert all(word in call.messages[-1]["content"] for word in call.text.split())


def test_an_imperfect_teacher_stops_early_on_multi_hop_questions_only():
    teacher = {"name": "scripted", "stop_early": 1}
    tasks, episodes = demonstrate(teacher=teacher, harness={"name": "search", "k": 1})
    assert [episode.reward for episode in episodes] == [len(task.supporting_ids) == 1 for task in tasks]


def test_with_no_gold_evidence_the_scripted_teacher_needs_a_passage_with_the_answer():
    _, [episode] = demonstrate([TASK], harness="search")
    assert episode.status == "no_evidence"


def test_the_team_is_written_down_as_one_agent():
    script = [
        "I need the ruler.\nQuery: Oz",
        "1. ruler of Oz\n2. Oz",
        "Not yet.\nSearch: Ev",
        "Ev",
        "Found.\nAnswer: Ozma",
    ]
    with openai_mock(*script) as mock:
        roles = {name: {"url": mock.url, "model": name} for name in ("planner", "rewriter", "observer")}
        _, [episode] = demonstrate([TASK], "team", harness="search", roles=roles)
    assert [request["model"] for request in mock.requests] == ["planner", *["rewriter", "observer"] * 2]
    assert [call.text for call in episode.calls] == [
        "<think>I need the ruler.</think><search>Oz\nruler of Oz</search>",
        "<think>Not yet.</think><search>Ev</search>",
        "<think>Found.</think><answer>Ozma</answer>",
    ]


def test_markdown_and_a_two_column_csv_train_in_one_command(tmp_path, capsys):
    """With no gold evidence, an endpoint writes the episodes, and only the right ones are kept."""
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes" / "ports.md").write_text("# Ports\n\nBilling uses port 8443. Search uses port 9200.")
    (tmp_path / "q.csv").write_text("Question,Answer\nBilling's port?,8443\nSearch's port?,9200\n")

    def teach(request):
        return "<search>port</search>" if len(request["messages"]) == 2 else "<answer>8443</answer>"

    data = f"data={{train: {tmp_path}/q.csv, corpus: {tmp_path}/notes, test: null}}"
    with openai_mock(teach) as mock:
        teacher = ["demonstrations.teacher=model", f"roles.teacher={{url: '{mock.url}', model: m}}"]
        train("smoke", f"out={tmp_path / 'run'}", data, "harness=search", *teacher, "demonstrations.tasks=4")
    kept = read_episodes(tmp_path / "run/warm/episodes")
    assert [episode.question for episode in kept] == ["Billing's port?"] * 2
    assert "Billing uses port 8443" in kept[0].calls[1].messages[-1]["content"]
    assert "in the top 5 for 100% of 2 questions" in capsys.readouterr().out
    assert metrics(tmp_path / "run", "rl")[-1]["reward"] > 0


def test_in_later_rounds_the_model_in_training_is_the_teacher(tmp_path):
    (tmp_path / "q.csv").write_text("question,answer\nWho?,Ozma\nWhat?,Ozma\nWhy?,Toto\n")
    (tmp_path / "c.yaml").write_text(
        f"{{model: tiny, out: {tmp_path}/run, data: {{train: {tmp_path}/q.csv}}, harness: direct,\n"
        "kind: sft, steps: 90, batch_size: 2, optim: {lr: 5e-3},\n"
        "demonstrations: {teacher: model, rounds: 3, tasks: 6}}"
    )
    with openai_mock("Ozma") as mock:
        train(tmp_path / "c.yaml", f"roles.teacher={{url: '{mock.url}', model: m}}", "budget.reply=6")
    rounds = [read_episodes(file) for file in sorted((tmp_path / "run/sft/episodes").iterdir())]
    assert len(mock.requests) == 6 and len(rounds) == 3 and all(rounds)
    assert {(e.question, e.answer) for episodes in rounds for e in episodes} == {
        ("Who?", "Ozma"),
        ("What?", "Ozma"),
    }


def test_a_teachers_finished_parts_outlast_a_failure(tmp_path, monkeypatch):
    monkeypatch.setattr("nanocapo.sft.PART", 8)
    with openai_mock(*["Ozma"] * 8, *[500] * 8, "Ozma") as mock:
        settings = [
            f"out={tmp_path}",
            "harness=direct",
            "kind=sft",
            "steps=1",
            "data.test=null",
            "capo.mode=off",
        ]
        settings += ["max_void_rate=0.3", "demonstrations={teacher: model, tasks: 16, min_reward: null}"]
        settings += [
            f"roles.teacher={{url: '{mock.url}', model: m, retries: 0}}",
            "stages.rl.demonstrations.tasks=1",
        ]
        with pytest.raises(ServiceError, match="8 of the last 16"):
            train("smoke", *settings)
        train("smoke", *settings, "--resume")
    assert len(read_episodes(tmp_path / "warm/episodes")) == 16 and len(mock.requests) == 8 + 8 + 8 + 1


def test_a_reader_need_not_be_taught_to_guess():
    tasks, episodes = demonstrate(
        teacher={"name": "scripted", "guess": False}, harness={"name": "rag", "k": 1}
    )
    for task, episode in zip(tasks, episodes):
        assert (episode.status == "ok") == (task.answers[0] in episode.searches[0].passages[0].text)
    assert {episode.status for episode in episodes} == {"ok", "no_evidence"}


def test_a_teacher_that_does_not_guess_fills_several_masks_from_one_passage():
    config = make_config(data={"train": "ramp.py:from_corpus?limit=20", "corpus": "toy:corpus"})
    tasks = [task for task in load_data(config.data).train if len(task.extra["masks"]) > 1]
    teacher = {"name": "scripted", "guess": False, "k": 3}
    harness = {"name": "ramp.py:fill", "k": 3}
    _, episodes = demonstrate(tasks, teacher, harness=harness, data=config.data.model_dump())
    answers = {}
    for task, episode in zip(tasks, episodes):
        if task.supporting_ids[0] in [passage.id for passage in episode.passages]:
            answers[task.answers[0]] = episode.answer or episode.status
    assert len(answers) >= 5 and list(answers.values()) == list(answers)


@pytest.mark.parametrize(
    ("line", "action"),
    [
        ("**Search query:** Ev", "<search>Ev</search>"),
        ("Next search: Ev", "<search>Ev</search>"),
        ("<search>Ev</search>", "<search>Ev</search>"),
        ("Final answer: Ozma", "<answer>Ozma</answer>"),
        ("<answer>Ozma</answer>", "<answer>Ozma</answer>"),
        ("Based on the search results, the answer is: Ozma", "<answer>Ozma</answer>"),
        ("To answer this, search: Ev", "<search>Ev</search>"),
        ("Search query for the answer: Ev", "<search>Ev</search>"),
        ("Oz: The Musical", "<answer>Oz: The Musical</answer>"),
    ],
)
def test_the_observer_sees_the_instruction_and_may_decide_in_its_own_words(line, action):
    with openai_mock("Oz", "Oz", line, "Ev", "Answer: Ozma") as mock:
        roles = {"teacher": {"url": mock.url, "model": "m"}}
        _, [episode] = demonstrate(
            [TASK], "team", harness={"name": "search", "prompt": "Rhyme."}, roles=roles
        )
    assert episode.calls[1].text == action
    assert all(mock.requests[i]["messages"][1]["content"].startswith("Rhyme.") for i in (0, 2))


def test_a_teacher_that_gives_up_does_not_know_the_answer():
    tasks = [
        replace(t, supporting_titles=[]) for t in demonstrate(harness="search")[0] if t.supporting_ids[1:]
    ]
    teacher = {"name": "scripted", "stop_early": 1}
    _, episodes = demonstrate(tasks, teacher, harness={"name": "search", "k": 1})
    assert {episode.answer for episode in episodes if episode.status == "ok"} == {"unknown"}


def test_the_overlong_penalty_does_not_drop_demonstrations():
    _, episodes = demonstrate(harness="search", kind="sft", overlong={"limit": 2, "buffer": 1})
    assert {episode.reward for episode in episodes} == {1}


def test_a_teachers_own_calls_do_not_become_parents():
    script = [tool_call("think", note="Hm."), tool_call("delegate", agent="reporter", task="Say."), "Ozma"]
    with openai_mock(*script, tool_call("finish", answer="Ozma")) as mock:
        role = {"url": mock.url, "model": "m"}
        _, [episode] = demonstrate([TASK], "model", roles={"teacher": role, "reporter": role})
    assert [call.parent for call in episode.calls] == [None, 0, 1, 1]


@pytest.mark.parametrize(("kept", "batches"), [(4, [[0, 1], [2, 3]]), (10, [[0, 1], [5, 6]])])
def test_spare_demonstrations_do_not_cut_a_curriculum_short(kept, batches):
    runtime = Runtime(make_config(kind="sft", steps=2, batch_size=2))
    demonstrations = Demonstrations(runtime, None, None, None)
    demonstrations.rounds = [list(range(kept))]
    assert [demonstrations.batch(step) for step in (1, 2)] == batches


def test_a_teachers_reply_that_was_cut_off_is_no_demonstration():
    with openai_mock(completion("It is Oz", "length")) as mock:
        roles = {"teacher": {"url": mock.url, "model": "m"}}
        _, [episode] = demonstrate([TASK], "model", harness="direct", roles=roles)
    assert (episode.status, episode.trained_calls) == ("length", [])


def from_file(episodes, folder, min_reward=1, **settings):
    write_episodes(folder / "recorded.jsonl", episodes)
    demonstrations = {"file": str(folder / "recorded.jsonl"), "min_reward": min_reward}
    config = make_config(kind="sft", steps=1, batch_size=2, demonstrations=demonstrations, **settings)
    return Demonstrations(Runtime(config), None, folder, folder).batch(1)


@pytest.mark.parametrize(("min_reward", "calls"), [(1, [1, 1]), (None, [2, 1])])
def test_a_right_answer_after_a_malformed_call_is_filtered_out(min_reward, calls, tmp_path, capsys):
    finish = tool_call("finish", answer=TASK.answers[0])
    scripts = ["<tool_call>{oops}</tool_call>", finish], [finish]
    episodes = [play_script(make_config(kind="sft"), replies) for replies in scripts]
    assert [episode.reward for episode in episodes] == [1, 1]
    assert [len(episode.calls) for episode in from_file(episodes, tmp_path, min_reward)] == calls
    assert "warning" not in capsys.readouterr().err


def test_capo_labels_act_on_a_recording(tmp_path):
    episode = play_script(make_config(harness="search"), ["<think>Hm, é.</think><answer>Ozma</answer>"])
    capo = {"mode": "random", "routes": ["args", "action", "thought"]}
    capo["labels"] = "examples/three_routes.py:labels"
    live = play_script(make_config(harness="search", capo=capo), [episode.calls[0].text])
    routes = from_file([episode], tmp_path, capo=capo)[0].calls[0].routes
    assert routes == live.calls[0].routes and 2 in routes and 2 not in episode.calls[0].routes


@pytest.mark.parametrize("inside_a_row", [False, True])
def test_a_cut_round_is_refused_and_a_deleted_one_must_come_out_the_same(inside_a_row, tmp_path):
    config = make_config(kind="sft", steps=1, batch_size=4, harness="direct")
    tasks = load_data(config.data).train

    def batch(first=0):
        return Demonstrations(Runtime(config), lambda *_: tasks[first : first + 4], tmp_path, tmp_path).batch(
            1
        )

    whole = batch()
    (tmp_path / "demonstrations-1.json").unlink()  # the first release kept no hash
    assert batch() == whole
    file = tmp_path / "episodes/demonstrations-1.jsonl"
    rows = file.read_bytes().splitlines(keepends=True)
    file.write_bytes(b"".join(rows[:3]) + rows[3][: 50 * inside_a_row])
    with pytest.raises(UserError, match="not as it was first written"):
        batch()
    file.unlink()
    assert batch() == whole
    file.unlink()
    with pytest.raises(UserError, match="not as it was first written"):
        batch(first=1)


def test_a_recording_with_a_route_that_the_stage_lacks_is_refused(tmp_path):
    episode = play_script(make_config(harness="direct"), [TASK.answers[0]])
    episode.calls[0].routes[0] = 2
    with pytest.raises(UserError, match=r"has no route in capo.routes"):
        from_file([episode], tmp_path, capo={"mode": "random"})


def test_a_recording_under_another_template_is_warned_of(tmp_path, capsys):
    episode = play_script(make_config(harness="direct"), [TASK.answers[0]])
    path = save_random_model(tmp_path / "model")
    template = (
        "{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}{{ '[bot]' if add_generation_prompt }}"
    )
    (tmp_path / "model/chat_template.jinja").write_text(template)
    from_file([episode], tmp_path, model=path)
    assert "seems to be of another chat template" in capsys.readouterr().err
