"""Agents outside the process, trained through the recording endpoint."""

import json
import sys

import psutil
import pytest
from common import HOME, TASK, make_config, metrics, relative_error, save_random_model, train, update_gradient
from servers import openai_mock

from nanocapo.actions import tool_call
from nanocapo.errors import ServiceError, UserError, warn_once
from nanocapo.records import ACTION, Task, read_episodes
from nanocapo.rollout import rollout
from nanocapo.runtime import Runtime

AGENTS = HOME / "tests" / "outside_agents.py"
SDK_AGENT = {"name": "outside.py:agent", "function": f"{HOME}/examples/agents_sdk.py:answer"}
TEAM = {"central": "policy", "researcher": "policy"}
ROOMY = {"context": 2048, "reply": 200}


def outside(function, **options):
    return {"name": "outside.py:agent", "function": f"{AGENTS}:{function}", **options}


def play(harness, questions, teacher=None, **settings):
    runtime = Runtime(make_config(**{"harness": harness, "budget": {"reply": 6}} | settings))
    return rollout(runtime, [Task(q, q, ["Ozma"]) for q in questions], "key", teacher=teacher)


def test_the_search_harness_is_the_same_over_http(tmp_path):
    train("smoke", f"out={tmp_path}", "harness={name: search, k: 1}", "stages.rl=null", "data.test=null")
    settings = {"model": str(tmp_path / "warm" / "model"), "budget": {"reply": 16}, "kind": "rl"}
    over_http = outside("search_harness", actions=["think", "search", "answer"])
    questions = [f"Who governs {name}?" for name in ("Oz", "Ev", "Ix", "Mo")] * 3
    sides = [play(harness, questions, **settings) for harness in ({"name": "search", "k": 1}, over_http)]

    def record(episodes):
        return [
            [(c.session, c.parent, c.prompt_ids, c.sampled_ids, c.routes) for c in e.calls] for e in episodes
        ]

    assert record(sides[0]) == record(sides[1])
    assert max(len(episode.calls) for episode in sides[0]) > 1
    assert any(ACTION in call.routes for episode in sides[1] for call in episode.calls)
    for episodes in sides:
        for number, episode in enumerate(episodes):
            for call in episode.calls:
                call.advantage = number - 5.5
    inside, through = (update_gradient(make_config(**settings), episodes)[0] for episodes in sides)
    assert relative_error(through, inside) < 1e-5


def test_the_openai_client_completes_training_steps(tmp_path, capfd):
    warn_once.cache_clear()
    settings = [f"harness={json.dumps(outside('two_calls'))}", f"reward={AGENTS}:by_length", "capo.mode=off"]
    train("smoke", f"out={tmp_path}", *settings, "kind=rl", "steps=2", "data.test=null")
    assert all(row["grad_norm"] > 0 and row["status/ok"] == 1 for row in metrics(tmp_path))
    assert "temperature is overridden" in capfd.readouterr().err


def test_the_agents_sdk_and_its_sub_agent_complete_training_steps(tmp_path):
    small = ["model=tiny", "data.sample=2", "optim.lr=3e-3", "stages.warm.steps=3", "stages.rl.steps=2"]
    train(
        "examples/agents_sdk.yaml",
        f"out={tmp_path}",
        *small,
        "stages.rl.capo.mode=random",
        f"stages.rl.reward={AGENTS}:by_length",
    )
    shown = read_episodes(tmp_path / "warm" / "episodes")[0]
    assert [(call.session, call.parent, call.actions) for call in shown.trained_calls] == [
        *[
            ("central", None, ["research"]),
            ("researcher", 0, ["search"]),
            ("researcher", 1, []),
            ("central", 0, []),
        ]
    ]
    assert [ACTION in call.routes for call in shown.calls] == [True, True, False, False]
    assert [row["grad_norm"] > 0 for row in metrics(tmp_path)] == [True] * 5


@pytest.mark.parametrize("second", ["Find Oz, too", "Find Oz"])
def test_a_search_and_a_sub_agent_are_put_down_to_the_call_that_asked_for_them(second):
    async def two_researchers(task, episode, turn, env):
        last = turn.messages[-1]
        if last["role"] == "tool":
            return "Ozma"
        if turn.role == "central":
            return tool_call("research", input="Find Oz") + tool_call("research", input=second)
        return tool_call("search", query=last["content"].removeprefix("Find "))

    for episode in play(SDK_AGENT, ["a", "b", "c"], two_researchers, roles=TEAM, budget=ROOMY):
        assert len({search.call for search in episode.searches}) == 2
        for search in episode.searches:
            asking = episode.calls[search.call]
            assert (asking.text, asking.parent) == (tool_call("search", query=search.query), 0)


def test_a_thought_is_no_part_of_the_answer():
    async def thinker(task, episode, turn, env):
        return "<think>Not Dorothy.</think>\n\nOzma"

    [episode] = play(SDK_AGENT, ["q"], thinker, roles=TEAM, budget=ROOMY, reward="em")
    assert (episode.answer, episode.reward) == ("Ozma", 1.0)


def test_a_mistake_in_the_settings_is_not_scored_though_the_agent_catches_it():
    async def delegator(task, episode, turn, env):
        return "Ozma" if turn.messages[-1]["role"] == "tool" else tool_call("research", input="Oz")

    with openai_mock("Hi") as mock:
        roles = TEAM | {"researcher": {"url": mock.url, "model": "m", "api_key_env": "UNSET_KEY"}}
        [episode] = play(SDK_AGENT, ["q"], delegator, roles=roles, budget=ROOMY)
    assert (episode.status, episode.reward) == ("void", None)
    assert "UNSET_KEY, which is not set" in episode.error


def test_an_agent_that_does_without_a_refused_request_is_scored_with_a_warning(capsys):
    [episode] = play(outside("does_without"), ["q"])
    assert (episode.status, episode.answer) == ("ok", "Ozma")
    assert "went on after a request was refused (n is not supported" in capsys.readouterr().err


def test_a_role_that_nobody_serves_is_not_scored_though_the_agent_catches_it():
    [episode] = play(outside("asks_no_role"), ["q"])
    assert episode.status == "void" and "picks a role" in episode.error


def test_an_agent_gets_no_other_keys_and_reaches_us_past_a_proxy(tmp_path, monkeypatch):
    keys = ["ROLE_KEY", "URL_KEY", "BODY_KEY", "SEARCH_KEY", "TEACHER_KEY", "NANOCAPO_KEY_0A"]
    for name in [*keys, "ITS_OWN"]:
        monkeypatch.setenv(name, name.lower())
    with openai_mock("From the proxy.") as proxy:
        monkeypatch.setenv("http_proxy", proxy.url.removesuffix("/v1"))
        monkeypatch.setenv("NO_PROXY", "mine.invalid")
        monkeypatch.delenv("no_proxy", raising=False)
        role = {"url": proxy.url + "?key=${URL_KEY}", "model": "m", "api_key_env": "ROLE_KEY"}
        warm = {"roles": {"teacher": role | {"api_key_env": "TEACHER_KEY"}}}
        (tmp_path / "config.yaml").write_text(json.dumps({"model": "tiny", "stages": {"warm": warm}}))
        roles = {"judge": role | {"extra_body": {"auth": {"key": "${BODY_KEY}"}}}}
        retriever = {"extra_body": {"key": "${SEARCH_KEY}"}}
        [episode] = play(outside("environment"), ["q"], roles=roles, retriever=retriever, out=str(tmp_path))
    assert len(episode.trained_calls) == 2 and not proxy.requests
    seen = json.loads(episode.answer)
    assert not seen.keys() & keys and (seen["ITS_OWN"], seen["no_proxy"]) == (
        "its_own",
        "127.0.0.1,mine.invalid",
    )


def test_an_agent_may_put_right_messages_that_the_template_refuses(tmp_path):
    path = save_random_model(tmp_path)
    template = tmp_path / "chat_template.jinja"
    strict = "{% if messages[0].role == 'assistant' %}{{ raise_exception('a user starts') }}{% endif %}"
    template.write_text(strict + template.read_text())
    [episode] = play(outside("starts_as_assistant"), ["q"], model=path)
    assert (episode.status, episode.answer) == ("ok", "Ozma")


def test_an_agents_file_is_a_module_whose_type_hints_resolve(tmp_path):
    (tmp_path / "agent.py").write_text(
        "from __future__ import annotations\nfrom typing import Literal, TypedDict, get_type_hints\n"
        "class State(TypedDict):\n    ruler: Literal['Ozma']\n"
        "def answer(*_):\n    return get_type_hints(State)['ruler'].__args__[0]\n"
    )
    [episode] = play({"name": "outside.py:agent", "function": f"{tmp_path}/agent.py:answer"}, ["q"])
    assert episode.answer == "Ozma"


def test_64_concurrent_episodes_lose_and_mix_no_calls():
    questions = [f"question {number}" for number in range(64)]
    for question, episode in zip(questions, play(outside("parallel_calls"), questions), strict=True):
        asked = {call.messages[0]["content"]: call.text for call in episode.trained_calls}
        assert len(episode.calls) == 3 and sorted(asked) == [f"{question}, part {n}" for n in range(3)]
        assert json.loads(episode.answer) == asked


def test_a_crash_or_a_hang_costs_one_episode_and_leaves_no_process(tmp_path):
    kinds = ["raise", "kill", "hang", "fine"]
    episodes = play(outside("misbehave", timeout=3), [f"{kind} {tmp_path / kind}" for kind in kinds])
    assert [episode.status for episode in episodes] == ["void", "void", "void", "ok"]
    assert ["KeyError" in episodes[0].error, "Died" in episodes[1].error, "Timeout" in episodes[2].error] == [
        True
    ] * 3
    assert "[key]" in episodes[0].error
    started = [int(pid) for kind in kinds for pid in (tmp_path / kind).read_text().split()]
    assert len(started) == 8 and not any(map(psutil.pid_exists, started))


def test_a_crash_can_be_blamed_on_the_policy(tmp_path):
    [episode] = play(outside("misbehave", on_error="score"), [f"raise {tmp_path / 'pids'}"])
    assert (episode.status, episode.reward, len(episode.trained_calls)) == ("agent_error", 0.0, 1)


def test_limits_end_an_episode_as_the_policys_failure():
    [endless] = play(outside("parallel_calls", max_calls=2), ["q"])
    [wordy] = play(outside("two_calls"), ["7" * 100], budget={"context": 50})
    assert (endless.status, endless.reward, wordy.status, wordy.reward) == (
        "out_of_turns",
        0.0,
        "length",
        0.0,
    )


def test_a_frozen_roles_overflow_is_the_usual_error_and_voids_nothing():
    [episode] = play(outside("overflows_a_specialist"), ["q"], budget={"context": 200, "reply": 6})
    assert (episode.status, episode.answer) == ("ok", "context_length_exceeded")


def test_a_command_reads_its_question_and_prints_its_answer():
    [episode] = play({"name": "outside.py:agent", "command": [sys.executable, str(AGENTS)]}, ["$(oops); é"])
    assert episode.calls[0].messages[0]["content"] == "$(oops); é" and len(episode.trained_calls) == 2
    assert episode.answer == episode.calls[1].text.strip()


def test_an_agent_that_cannot_be_loaded_is_the_users_mistake(tmp_path):
    (tmp_path / "agent.py").write_text("import no_such_library")
    with pytest.raises(UserError, match="no_such_library"):
        play({"name": "outside.py:agent", "function": f"{tmp_path}/agent.py:answer"}, ["q"])
    with pytest.raises(UserError, match="no_such_program"):
        play({"name": "outside.py:agent", "command": "no_such_program"}, ["q"])


def test_when_every_agent_fails_the_run_stops_and_says_why():
    with pytest.raises(ServiceError, match="ended with status 1"):
        play({"name": "outside.py:agent", "command": "false", "on_error": "score"}, [TASK.question] * 8)


def test_the_scripted_teacher_may_not_teach_an_outside_agent_to_guess(tmp_path):
    (tmp_path / "agent.py").write_text(
        "import openai\ndef answer(question, base_url, api_key):\n"
        "    client = openai.OpenAI(base_url=base_url, api_key=api_key)\n"
        "    tools = [{'type': 'function', 'function': {'name': 'lookup'}}]\n"
        "    messages = [{'role': 'user', 'content': question}]\n"
        "    reply = client.chat.completions.create(model='agent', messages=messages, tools=tools)\n"
        "    return reply.choices[0].message.content\n"
    )
    harness = f"harness={{name: 'outside.py:agent', function: '{tmp_path}/agent.py:answer'}}"
    with pytest.raises(UserError, match="would teach it to guess"):
        train("smoke", f"out={tmp_path / 'b'}", harness, "steps=1")
