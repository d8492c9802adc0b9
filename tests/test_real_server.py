"""Against a third party's server: `transformers serve` with SmolLM2-135M-Instruct, on loopback."""

import asyncio

import pytest
from common import TASK, FixedRetriever, make_config, play_script
from servers import SERVED_MODEL, transformers_serve

from nanocapo import sft
from nanocapo.actions import tool_call
from nanocapo.config import Role
from nanocapo.endpoint import Endpoint
from nanocapo.records import Passage, Task
from nanocapo.rollout import rollout
from nanocapo.run.scores import score_predictions
from nanocapo.runtime import Runtime


@pytest.fixture(scope="module")
def served():
    with transformers_serve() as url:
        yield url


def test_the_judge_gives_readable_verdicts(served, tmp_path):
    """A model this small cannot be trusted to be right, so this asks only that it is understood."""
    tasks = [
        Task("right", "What is the capital of France?", ["Paris"]),
        Task("wrong", "Who wrote Hamlet?", ["William Shakespeare"]),
    ]
    predictions = [{"id": "right", "prediction": "Paris"}, {"id": "wrong", "prediction": "Jane Austen"}]
    judge = Role(url=served, model=SERVED_MODEL, max_tokens=24, timeout=300)
    summary = score_predictions(tasks, predictions, tmp_path, judge)
    assert summary["unscored"] == {"void": 0, "judge": 0}
    assert summary["judge"] in (0, 0.5, 1)
    assert summary["judged_by"]["model"] == SERVED_MODEL


def test_a_reply_ends_on_its_stop_string_or_its_limit(served):
    async def ask():
        endpoint = Endpoint(Role(url=served, model=SERVED_MODEL, timeout=300))
        messages = [{"role": "user", "content": "What is the capital of France?"}]
        try:
            whole = await endpoint.chat(messages, max_tokens=4)
            return whole, await endpoint.chat(messages, max_tokens=16, stop=[whole.text.split()[1]])
        finally:
            await endpoint.close()

    whole, stopped = asyncio.run(ask())
    assert (whole.finish, whole.reply_tokens) == ("length", 4)
    assert whole.text.startswith(stopped.text.rstrip())
    assert 0 < len(stopped.text) < len(whole.text)


def test_a_frozen_specialist_reports_to_the_central_agent(served):
    roles = {"researcher": {"url": served, "model": SERVED_MODEL, "max_tokens": 16}}
    config = make_config(harness={"name": "central", "researcher": "read", "k": 1}, roles=roles)
    replies = [tool_call("delegate", agent="researcher", task="Oz"), tool_call("finish", answer="Ozma")]
    episode = play_script(config, replies, retriever=FixedRetriever([Passage("1", "Oz", "Ozma governs Oz.")]))
    _, specialist, last = episode.calls
    assert episode.status == "ok" and not specialist.trained and specialist.reply_tokens > 0
    assert specialist.text.split()[0] in last.messages[1]["content"]


def test_the_teachers_three_roles(served, monkeypatch):
    asked, real = [], Endpoint.chat

    async def chat(self, messages, **options):
        asked.append(messages[0]["content"])
        return await real(self, messages, **options)

    monkeypatch.setattr(Endpoint, "chat", chat)
    roles = {"teacher": {"url": served, "model": SERVED_MODEL, "max_tokens": 16}}
    runtime = Runtime(make_config(harness={"name": "search", "k": 1, "turns": 2}, roles=roles))
    [episode] = rollout(runtime, [TASK], "key", teacher=sft.team)
    assert asked[:3] == [sft.PLANNER_PROMPT, sft.REWRITER_PROMPT, sft.OBSERVER_PROMPT]
    assert episode.calls[0].actions[-1] == "search" and episode.searches and not episode.void
