"""Text built to make a parser backtrack. Nothing is timed: at this length a quadratic one would not end."""

import json

import pytest

from nanocapo.actions import defuse, parse_actions, unlisted
from nanocapo.capo import label_routes
from nanocapo.chat import inline_tools
from nanocapo.data.layouts import read_passages, read_tasks
from nanocapo.records import ACTION, ARGS
from nanocapo.rewards import normalize
from nanocapo.s3 import query_text, selection

LENGTH = 300_000
UNITS = [
    "<search>",
    "<tool_call>",
    '<tool_call>{"name":"',
    "[",
    '["a",',
    '"',
    "\\",
    " ",
    " (",
    "1",
    "---\n",
    "a",
]


@pytest.fixture(params=UNITS)
def text(request):
    return request.param * (LENGTH // len(request.param)) + "!"


def test_the_action_parsers_and_the_labeller(text):
    actions = parse_actions(f"<answer>x</answer>{text}</tool_call>", ["f"], ["search", "answer"])
    routes = label_routes([(i, i + 1) for i in range(LENGTH)], actions)
    assert routes[:8] == [ARGS, *[ACTION] * 6, ARGS] and routes.count(ACTION) == 12
    assert query_text(text) == text and selection("ab", text, 1) == []
    assert unlisted(text).endswith("!") and defuse(text).endswith("!") and "!" not in normalize(text)


def test_the_readers(text, tmp_path):
    (tmp_path / "q.jsonl").write_text(json.dumps({"question": text, "answers": text}))
    (tmp_path / "q.csv").write_text('question,answers\nq,"{}"'.format(text.replace('"', '""')))
    (tmp_path / "c.md").write_text(text)
    for name in ("q.jsonl", "q.csv"):
        assert read_tasks(str(tmp_path / name))[0].answers == [text.strip()]
    assert list(read_passages(str(tmp_path / "c.md")))[-1].text.endswith("!")


def test_many_messages_in_a_row():
    messages = [{"role": "user", "content": "a" * 10**7}, *[{"role": "user", "content": "b"}] * LENGTH]
    assert len(inline_tools(messages, [])[0]["content"]) == 10**7 + 2 * LENGTH
