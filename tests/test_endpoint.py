"""The endpoint client against a loopback mock: what it sends, what it returns, and every fault."""

import asyncio
import json
import threading
import traceback

import pytest
from common import make_config
from servers import HANG_UP, STALL, TRICKLE, Response, completion, error, openai_mock

from nanocapo.config import Config, Role
from nanocapo.endpoint import _LOOPBACK, Endpoint
from nanocapo.errors import PolicyFailure, ServiceError, UserError
from nanocapo.keys import body_with_keys
from nanocapo.records import Reply, Task
from nanocapo.rollout import rollout
from nanocapo.runtime import Runtime

MESSAGES = [{"role": "user", "content": "Hello"}]
SCHEMA = {"type": "object"}
FAULTS = {
    "429": 429,
    "500": 500,
    "null content": None,
    "stall": STALL,
    "trickle": TRICKLE,
    "hang up": HANG_UP,
    "html": Response(200, "<html>\nproxy\n</html>", {"content-type": "text/html"}),
    "no choices": Response(200, {"choices": []}),
    "content of another type": completion(7),
    "aborted": completion("<answer>Par", "abort"),
    "failed": completion("", "error"),
    "filtered": completion("The", "content_filter"),
}


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr("openai._base_client.INITIAL_RETRY_DELAY", 0.001)


def chat(mock, role=None, times=1, **options):
    """The last of `times` replies, asked for one after another."""

    async def run():
        endpoint = Endpoint(Role(url=mock.url, model="m", **(role or {})))
        try:
            return [await endpoint.chat(MESSAGES, max_tokens=9, **options) for _ in range(times)][-1]
        finally:
            await endpoint.close()

    return asyncio.run(run())


def test_request_and_reply():
    with openai_mock("Hi") as mock:
        assert chat(mock) == Reply("Hi", "eos", prompt_tokens=11, reply_tokens=5)
        chat(mock, {"temperature": 0.5}, stop=list("vwxyz"), seed=2**40 + 3)
    plain = {"model": "m", "messages": MESSAGES, "temperature": 0, "max_tokens": 9, "repetition_penalty": 1}
    assert mock.requests[0] == plain
    assert mock.requests[1] == plain | {"temperature": 0.5, "stop": list("vwxy"), "seed": 3}


@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
def test_a_fault_is_retried_then_reported(fault):
    role = {"retries": 1, "timeout": 0.5 if fault in (STALL, TRICKLE) else 60}
    with openai_mock(fault) as mock, pytest.raises(ServiceError) as raised:
        chat(mock, role)
    assert "\n" not in str(raised.value) and len(mock.requests) == 2


def test_passing_faults_cost_nothing():
    with openai_mock(429, 500, None, "Hi") as mock:
        assert chat(mock).text == "Hi"
    assert len(mock.requests) == 4


def test_retry_after_is_obeyed_up_to_a_limit(monkeypatch):
    pauses, sleep = [], asyncio.sleep
    monkeypatch.setattr("anyio.sleep", lambda seconds: pauses.append(seconds) or sleep(0))
    busy = [error(429, headers={"retry-after": seconds}) for seconds in ("7", "9999")]
    with openai_mock(*busy, "Hi") as mock, pytest.raises(ServiceError, match="429"):
        chat(mock)
    assert [pause for pause in pauses if pause] == [pytest.approx(7, abs=1)]


@pytest.mark.parametrize("status", [400, 401, 404])
def test_a_refusal_is_not_retried(status):
    with openai_mock(status) as mock, pytest.raises(ServiceError, match=f"HTTP {status}"):
        chat(mock)
    # A 400 may be about the one field that the protocol lacks.
    assert ["repetition_penalty" in sent for sent in mock.requests] == [True] + [False] * (status == 400)


@pytest.mark.parametrize(
    "message", ["This model's maximum context length is 8 tokens", "context_length_exceeded", "max_model_len"]
)
def test_a_prompt_that_is_too_long_is_the_policys_failure(message):
    with openai_mock(error(400, message)) as mock, pytest.raises(PolicyFailure, match="length"):
        chat(mock, schema=SCHEMA)
    assert ["max_tokens" in request for request in mock.requests] == [True, False]


def test_concurrency_is_reached_and_not_passed():
    together, running, peaks = threading.Barrier(3, timeout=30), [], []

    def reply(request):
        running.append(1)
        together.wait()
        peaks.append(len(running))
        running.pop()
        return request["messages"][0]["content"]

    async def run(url):
        endpoint = Endpoint(Role(url=url, model="m", concurrency=3, retries=0))
        calls = [endpoint.chat([{"role": "user", "content": text}], max_tokens=1) for text in "abcdefghi"]
        replies = await asyncio.gather(*calls)
        await endpoint.close()
        return "".join(reply.text for reply in replies)

    with openai_mock(reply) as mock:
        assert asyncio.run(run(mock.url)) == "abcdefghi"
    assert max(peaks) == 3


def test_openai_variables_stay_at_home(monkeypatch):
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", "private")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Team: private\nAuthorization: Bearer private")
    monkeypatch.setenv("MY_KEY", "named\n")
    with openai_mock("Hi") as mock, openai_mock("Hi") as other:
        monkeypatch.setenv("OPENAI_BASE_URL", other.url)
        chat(mock)
        chat(mock, {"api_key_env": "MY_KEY"})
    assert "private" not in json.dumps(mock.headers) and not other.requests
    assert [headers.get("authorization") for headers in mock.headers] == [None, "Bearer named"]


def test_a_redirect_is_not_followed():
    with openai_mock("Hi") as other:
        moved = Response(307, "", {"location": other.url})
        with openai_mock(moved) as mock, pytest.raises(ServiceError, match="HTTP 307"):
            chat(mock)
    assert not other.requests


def test_an_echoed_key_is_not_reported(monkeypatch):
    key = "sk-" + "0123456789" * 30
    monkeypatch.setenv("MY_KEY", key)
    with openai_mock(error(401, f"bad key {key}")) as mock, pytest.raises(ServiceError) as raised:
        chat(mock, {"api_key_env": "MY_KEY"})
    assert key[:9] not in "".join(traceback.format_exception(raised.value))
    assert "api_key_env" in str(raised.value)


def test_mistakes_in_a_role(monkeypatch):
    monkeypatch.delenv("MY_KEY", raising=False)
    with openai_mock("Hi") as mock:
        with pytest.raises(UserError, match="MY_KEY, which is not set"):
            chat(mock, {"api_key_env": "MY_KEY"})
        with pytest.raises(UserError, match="names a variable"):
            chat(mock, {"api_key_env": "sk-pasted-here"})
        with pytest.raises(UserError, match="not an HTTP address"):
            Endpoint(Role(url=mock.url.removeprefix("http://"), model="m"))


def test_native_tool_calls_become_text():
    calls = [
        {"function": {"name": "search", "arguments": '{"query": "é"}'}},
        {"function": {"name": "search", "arguments": {"query": "b"}}},
        {"function": {"name": "finish", "arguments": ""}},
    ]
    with openai_mock(completion(None, "tool_calls", tool_calls=calls)) as mock:
        assert chat(mock).text.splitlines() == [
            '<tool_call>{"name": "search", "arguments": {"query": "é"}}</tool_call>',
            '<tool_call>{"name": "search", "arguments": {"query": "b"}}</tool_call>',
            '<tool_call>{"name": "finish", "arguments": {}}</tool_call>',
        ]


@pytest.mark.parametrize(
    ("sent", "sent_finish", "text", "finish"),
    [
        ("<search>a", "stop", "<search>a</search>", "stop"),
        ("I could <search>, but <answer>a", "stop", "I could <search>, but <answer>a</answer>", "stop"),
        ("<search>a</search>", "stop", "<search>a</search>", "stop"),
        ("<answer>a</answer> <search>b</search> c", "length", "<answer>a</answer>", "stop"),
        ("<search>a", "length", "<search>a", "length"),
        ("<done>", "stop", "<done>True</done>", "stop"),
        ("<done>False</done>", "stop", "<done>False</done>", "eos"),
        ("<done>False</done><search>a", "stop", "<done>False</done><search>a</search>", "stop"),
        ("no tag", "stop", "no tag", "eos"),
        ("", "stop", "", "eos"),
    ],
)
def test_text_ends_with_its_stop_string(sent, sent_finish, text, finish):
    with openai_mock(completion(sent, sent_finish)) as mock:
        reply = chat(mock, stop=["</search>", "</answer>", "True</done>"])
    assert (reply.text, reply.finish) == (text, finish)


def test_a_refused_schema_is_dropped_for_good():
    with openai_mock(lambda request: 422 if "response_format" in request else "Hi") as mock:
        assert chat(mock, {"retries": 0}, times=2, schema=SCHEMA).text == "Hi"
    assert ["response_format" in request for request in mock.requests] == [True, False, False]
    assert mock.requests[0]["response_format"]["json_schema"]["schema"] == SCHEMA


def test_a_passing_fault_does_not_drop_the_schema():
    with openai_mock(500, "Hi") as mock:
        chat(mock, times=2, schema=SCHEMA)
    assert ["response_format" in request for request in mock.requests] == [True] * 3


def test_a_server_that_wants_max_completion_tokens_gets_it():
    refusal = error(400, "max_tokens is not supported: use max_completion_tokens")
    with openai_mock(lambda request: refusal if "max_tokens" in request else "Hi") as mock:
        chat(mock, times=2)
    assert [request.get("max_completion_tokens") for request in mock.requests] == [None, 9, 9]


def test_half_a_character_is_sent_as_a_replacement_character():
    """JSON can hold a lone surrogate, as in a passage cut inside an emoji, and UTF-8 cannot."""
    with openai_mock("Hi") as mock:
        chat(mock, stop=["a\ud83d"])
    assert mock.requests[0]["stop"] == ["a\ufffd"]


@pytest.mark.parametrize("field", ["temperature", "stop", "seed"])
def test_a_refused_option_is_dropped_for_good(field):
    refusal = error(400, f"Unsupported value: '{field}' does not go with this model")
    with openai_mock(lambda request: refusal if field in request else "<a>x</a> and more") as mock:
        assert chat(mock, {"retries": 0}, times=2, stop=["</a>"], seed=1, schema=SCHEMA).text == "<a>x</a>"
    assert [field in request for request in mock.requests] == [True, False, False]
    assert all("response_format" in request for request in mock.requests)


@pytest.mark.parametrize(
    "reply",
    [
        completion("", "length"),
        completion(None, "length"),
        error(400, "Input length (9000 tokens) exceeds the maximum allowed length (8186 tokens)."),
    ],
)
def test_nothing_at_the_length_limit_is_no_answer(reply):
    with openai_mock(reply) as mock, pytest.raises(PolicyFailure, match="length"):
        chat(mock)


def test_a_stop_string_inside_a_thought_stops_nothing():
    thought = "<think>Not <a>x</a> but y.</think><a>y</a>"
    with openai_mock(lambda request: "<think>Not <a>x" if "stop" in request else f"{thought}!") as mock:
        assert chat(mock, stop=["</a>"]).text == thought


def test_a_roles_extra_body_is_sent():
    extra = {"chat_template_kwargs": {"enable_thinking": False}, "temperature": 1}
    with openai_mock("Hi") as mock:
        chat(mock, {"extra_body": extra})
    assert mock.requests[0].items() >= extra.items()


@pytest.mark.parametrize(
    ("login", "rest", "path", "authorization"),
    [
        ("", "/v1?key=${SOME_KEY}&v=2", "/v1/chat/completions?key=s3cret%2B%2F%3D&v=2", None),
        ("", "/${PLAIN_KEY}/v1/", "/s3cret/v1/chat/completions", None),
        ("me:${PLAIN_KEY}@", "/v1", "/v1/chat/completions", "Basic bWU6czNjcmV0"),
    ],
)
def test_a_key_in_the_url_is_sent_and_never_shown(login, rest, path, authorization, monkeypatch):
    monkeypatch.setenv("SOME_KEY", "s3cret+/=")
    monkeypatch.setenv("PLAIN_KEY", "s3cret")
    with openai_mock(error(404, f"Cannot POST {path} as {authorization}")) as mock:
        mock.url = f"http://{login}127.0.0.1:{mock.server_port}{rest}"
        with pytest.raises(ServiceError, match=r"Cannot POST .*\[key\]") as raised:
            chat(mock)
    assert (mock.paths, mock.headers[0].get("authorization")) == ([path], authorization)
    assert "s3cret" not in str(raised.value) and "bWU6" not in str(raised.value)


def test_a_key_in_extra_body_is_sent_and_never_saved_or_shown():
    plain = {"max_tokens": 5, "eos_token": "</s>", "author": "me", "chat_template": "${x} y"}
    plain["guided_json"] = {"properties": {"key": {"type": "string"}}}
    keys = {
        "api_key": "hunter1",
        "auth": {"with": ["hunter2"]},
        "accessToken": "hunter3",
        "x": "sk-hunter4444",
    }
    with openai_mock("Hi", error(401, "bad key hunter1")) as mock:
        bodies = {"judge": plain | keys, "spare": {"api_key": "hunter5"}}
        roles = {name: {"url": mock.url, "model": "m", "extra_body": body} for name, body in bodies.items()}
        settings = {"model": "tiny", "roles": roles, "retriever": {"extra_body": {"token": "hunter6"}}}
        saved = Config(**settings).model_dump()
        with pytest.raises(ServiceError, match=r"bad key \[key\]"):
            chat(mock, {"extra_body": bodies["judge"]}, times=2)
    assert mock.requests[0].items() >= bodies["judge"].items()
    assert "hunter" not in str(saved) and saved["roles"]["judge"]["extra_body"].items() >= plain.items()
    assert Config(**settings).model_dump() == Config(**saved).model_dump() == saved  # so a resume is allowed
    assert {name: body_with_keys(saved["roles"][name]["extra_body"]) for name in bodies} == bodies


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_a_loopback_endpoint_is_never_asked_through_a_proxy(host, monkeypatch):
    with openai_mock("proxied") as proxy, openai_mock("Hi") as mock:
        for name in ("http_proxy", "all_proxy"):
            monkeypatch.setenv(name, proxy.url.removesuffix("/v1"))
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        mock.url = mock.url.replace("127.0.0.1", host)
        assert chat(mock).text == "Hi"
    assert not proxy.requests


def test_which_hosts_are_loopback():
    here = ["127.9.0.1", "127.1", "::1", "::", "::ffff:127.0.0.1", "0.0.0.0", "a.localhost."]
    assert all(map(_LOOPBACK.fullmatch, here))
    assert not any(map(_LOOPBACK.fullmatch, ["192.0.2.1", "localhost.example", "127.0.0.1.example"]))


def test_a_prompt_that_fits_is_answered_though_max_tokens_does_not():
    too_large = "'max_tokens' is too large: 9. This model's maximum context length is 12 tokens"
    with openai_mock(error(400, too_large), "Oz") as mock:
        chat(mock, times=2)
    assert ["max_tokens" in request for request in mock.requests] == [True, False, True]
    assert all(request["repetition_penalty"] == 1 for request in mock.requests)


def test_no_policy_call_waits_for_a_slow_endpoint():
    """The server replies only when another episode's three policy calls are done."""
    sampled = threading.Event()

    async def harness(question, env):
        if question == "slow":
            return (await env.chat(MESSAGES, role="far")).text
        for _ in range(3):
            await env.chat(MESSAGES, max_tokens=2)
        sampled.set()

    with openai_mock(lambda _: f"sampled: {sampled.wait(20)}") as mock:
        runtime = Runtime(make_config(roles={"far": {"url": mock.url, "model": "m"}}))
        runtime.harness = harness
        slow, _ = rollout(runtime, [Task(name, name, ["a"]) for name in ("slow", "local")], "key")
    assert slow.answer == "sampled: True"
