"""The endpoint's protocol, as the `openai` client sees it, and the commands that use a trained model."""

import asyncio
import json
import subprocess
import threading

import openai
import pytest
from common import call_main, command, make_config

from nanocapo import ask
from nanocapo.actions import parse_actions, tool_call, tool_schema
from nanocapo.chat_server import Account, ChatServer
from nanocapo.endpoint import listen
from nanocapo.errors import UserError
from nanocapo.harness import Team
from nanocapo.records import Reply, read_episodes
from nanocapo.runtime import LocalModel

HI = [{"role": "user", "content": "Hi"}]
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
TWO_CALLS = "Let me see. " + tool_call("add", a=1) + "\n" + tool_call("add", a="é")


@pytest.fixture
def echo():
    """A server whose model says the last message back. Gives a client, the server and the requests served."""
    loop, seen = asyncio.new_event_loop(), []
    threading.Thread(target=loop.run_forever, daemon=True).start()

    async def chat(request):
        seen.append(request)
        text = request.chat[-1]["content"]
        return Reply(
            text, "eos", parse_actions(text, ["add"] if request.options["tools"] else []), 7, len(seen)
        )

    server = ChatServer(listen("127.0.0.1", 0))
    server.accounts["key"] = Account(chat, None, ["agent", "central"], loop=loop)
    yield openai.OpenAI(base_url=server.url, api_key="key"), server, seen
    server.uvicorn.should_exit = True
    loop.call_soon_threadsafe(loop.stop)


def say(client, text="Hi", **options):
    messages = [{"role": "user", "content": text}]
    return client.chat.completions.create(**{"model": "agent", "messages": messages} | options)


def test_parallel_tool_calls_and_their_results(echo):
    client, _, seen = echo
    reply = say(client, TWO_CALLS, tools=TOOLS)
    [choice] = reply.choices
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", "Let me see.")
    assert [call.function.arguments for call in choice.message.tool_calls] == ['{"a": 1}', '{"a": "é"}']
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (7, 1, 8)

    results = [
        {"role": "tool", "tool_call_id": call.id, "content": "2"} for call in choice.message.tool_calls
    ]
    say(client, messages=[*HI, choice.message, *results], tools=TOOLS)
    chat = LocalModel("tiny", make_config()).chat
    prompt = chat.decode(chat.prompt_ids(seen[-1].chat, seen[-1].options["tools"]))
    assert tool_call("add", a=1) in prompt and prompt.count("<tool_response>2</tool_response>") == 2


def test_tool_results_are_put_in_the_order_of_their_calls(echo):
    client, _, seen = echo
    asked = say(client, TWO_CALLS, tools=TOOLS).choices[0].message
    first, second = (
        {"role": "tool", "tool_call_id": call.id, "content": text}
        for call, text in zip(asked.tool_calls, ("one", "two"))
    )
    say(client, messages=[*HI, asked, second, first, *HI], tools=TOOLS)
    assert [message["content"] for message in seen[-1].chat] == ["Hi", "Let me see.", "one", "two", "Hi"]
    assert "call_" not in json.dumps(seen[-1].chat)


@pytest.mark.parametrize("continued", [True, False])
def test_a_final_message_can_be_continued(echo, continued):
    client, _, seen = echo
    messages = [*HI, {"role": "assistant", "content": "<query>"}]
    say(client, messages=messages, extra_body={"continue_final_message": continued})
    chat = LocalModel("tiny", make_config()).chat
    assert chat.decode(chat.prompt_ids(seen[-1].chat)).endswith("<query>") == continued


def test_a_malformed_or_unoffered_tool_call_stays_text(echo):
    for text, options in [("<tool_call>{</tool_call>", {}), (TWO_CALLS, {"tool_choice": "none"})]:
        message = say(echo[0], text, tools=TOOLS, **options).choices[0].message
        assert (message.content, message.tool_calls) == (text, None)


def test_a_stream_adds_up_to_the_whole_reply(echo):
    options = {"tools": TOOLS, "stream_options": {"include_usage": True}}
    messages = [{"role": "user", "content": TWO_CALLS}]
    with echo[0].chat.completions.stream(model="agent", messages=messages, **options) as stream:
        whole = stream.get_final_completion()
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == ("Let me see.", "tool_calls")
    assert [c.function.arguments for c in whole.choices[0].message.tool_calls] == ['{"a": 1}', '{"a": "é"}']
    assert whole.usage.total_tokens == 8


def test_content_parts_stop_limits_and_models(echo):
    client, _, seen = echo
    parts = [{"type": "text", "text": "one "}, {"type": "text", "text": "END two"}]
    assert say(client, parts, stop="END", max_tokens=5).choices[0].message.content == "one "
    say(client, model="central", stop=["a", "b"], max_completion_tokens=9)
    assert [(r.options["role"], r.options["stop"], r.options["max_tokens"]) for r in seen] == [
        *[("agent", ["END"], 5), ("central", ["a", "b"], 9)]
    ]
    assert [model.id for model in client.models.list()] == ["agent", "central"]


def test_a_retry_is_answered_from_the_first_attempt_and_a_repeat_is_not(echo):
    client, _, seen = echo
    say(client)
    assert say(client, extra_headers={"x-stainless-retry-count": "1"}).usage.completion_tokens == 1
    assert say(client).usage.completion_tokens == 2
    say(client, "the first attempt never arrived", extra_headers={"x-stainless-retry-count": "1"})
    assert len(seen) == 3


def test_sampling_parameters_are_overridden_and_named(echo):
    create = echo[0].chat.completions.with_raw_response.create
    assert "x-nanocapo-overridden" not in create(model="agent", messages=HI, top_p=1, n=1).headers
    headers = create(model="agent", messages=HI, temperature=0, top_p=0.9).headers
    assert headers["x-nanocapo-overridden"] == "temperature, top_p"


@pytest.mark.parametrize(
    ("options", "status", "words"),
    [
        ({"n": 2}, 400, "n is not supported"),
        ({"response_format": {"type": "json_object"}}, 400, "response_format"),
        ({"logit_bias": {"5": 10}}, 400, "logit_bias"),
        ({"max_tokens": 0}, 400, "max_tokens"),
        ({"messages": []}, 400, "messages"),
        ({"text": [{"type": "image_url", "image_url": {"url": "data:,"}}]}, 400, "content"),
        ({"text": "x" * 2**21}, 413, "over 2097152 bytes"),
        ({"model": "gpt-4o"}, 404, "agent, central"),
        ({"extra_headers": {"origin": "null"}}, 403, "web pages"),
    ],
)
def test_refusals_come_in_openais_shape(echo, options, status, words):
    with pytest.raises(openai.APIStatusError) as caught:
        say(echo[0], **options)
    assert caught.value.status_code == status and not echo[2]
    assert words in caught.value.body["message"] and caught.value.type == "invalid_request_error"


def test_deep_nesting_is_refused(echo):
    with pytest.raises(openai.BadRequestError, match="recursion limit"):
        echo[0].post("/chat/completions", content=b'{"a":' * 100_000, cast_to=str)


def test_a_wrong_or_expired_key_gets_401(echo):
    client, server, _ = echo
    with pytest.raises(openai.AuthenticationError):
        say(client.with_options(api_key="wrong"))
    server.accounts.clear()
    with pytest.raises(openai.AuthenticationError):
        say(client)


def test_a_served_checkpoint_says_what_it_said_in_evaluation(smoke_run):
    call = read_episodes(smoke_run / "rl" / "eval" / "episodes")[0].calls[0]
    team = [getattr(Team, name) for name in ("delegate", "finish")]
    tools = [tool_schema(method.__get__(object())) for method in team]
    with subprocess.Popen(
        command("serve.py", smoke_run, "--port", 0, "data.corpus=moved/"), stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            url = next(line for line in server.stderr if line.startswith("serving")).split()[1]
            client = openai.OpenAI(base_url=url, api_key="any")
            with pytest.raises(openai.BadRequestError, match="moved"):  # and the server lives on
                client.post("/search", body={"query": "Oz"}, cast_to=str)
            reply = say(client, model="central", messages=call.messages, tools=tools)
            drawn = [say(client, temperature=1.5, seed=seed).choices[0].message.content for seed in (1, 1, 2)]
        finally:
            server.kill()
    [made] = reply.choices[0].message.tool_calls
    assert tool_call(made.function.name, **json.loads(made.function.arguments)) == call.text
    assert reply.usage.prompt_tokens == len(call.prompt_ids)
    assert drawn[0] == drawn[1] != drawn[2]


def test_ask_prints_the_steps(smoke_run, capsys):
    episode = read_episodes(smoke_run / "rl" / "eval" / "episodes")[0]
    call_main(ask, smoke_run, episode.question)
    lines = capsys.readouterr().out.splitlines()
    assert lines[:2] == [f"central: {episode.calls[0].text}", f"    search: {episode.searches[0].query}"]
    assert "answer: " in lines[-1]
    with pytest.raises(UserError, match="holds no trained model"):
        call_main(ask, smoke_run / "rl" / "eval", "Who?")


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "add"}}])
def test_a_forced_tool_choice_is_accepted_and_sampled_freely(echo, choice):
    client, _, _ = echo
    assert say(client, "No call.", tools=TOOLS, tool_choice=choice).choices[0].message.content == "No call."
