"""Agents for test_outside.py. Run as a command, this is `two_calls`."""

import asyncio
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from openai import AsyncOpenAI, BadRequestError, NotFoundError, OpenAI
from openai.resources import chat  # noqa: F401  (imported once here, and not again in every episode)

sys.path.append(str(Path(__file__).parent.parent))
from nanocapo import harness
from nanocapo.actions import parse_actions
from nanocapo.errors import PolicyFailure
from nanocapo.records import Passage, Reply


def two_calls(question, base_url=None, api_key=None):
    client, messages = OpenAI(base_url=base_url, api_key=api_key), []
    for text in (question, "Are you sure?"):
        messages.append({"role": "user", "content": text})
        reply = client.chat.completions.create(model="agent", messages=messages, temperature=0)
        messages.append(reply.choices[0].message)
    return messages[-1].content


async def parallel_calls(question, base_url, api_key):
    create = AsyncOpenAI(base_url=base_url, api_key=api_key).chat.completions.create
    parts = [f"{question}, part {n}" for n in range(3)]
    replies = await asyncio.gather(
        *(create(model="agent", messages=[{"role": "user", "content": p}]) for p in parts)
    )
    return json.dumps({part: reply.choices[0].message.content for part, reply in zip(parts, replies)})


def does_without(question, base_url, api_key):
    try:
        OpenAI().chat.completions.create(model="agent", messages=[{"role": "user", "content": "Hi"}], n=2)
    except BadRequestError:
        return "Ozma"


def asks_no_role(question, base_url, api_key):
    try:
        OpenAI().chat.completions.create(model="nobody", messages=[{"role": "user", "content": "Hi"}])
    except NotFoundError:
        return "Ozma"


def overflows_a_specialist(question, base_url, api_key):
    two_calls(question)
    try:
        OpenAI().chat.completions.create(model="reporter", messages=[{"role": "user", "content": "7" * 999}])
    except BadRequestError as error:
        return error.code


def environment(question, base_url, api_key):
    two_calls(question)
    return json.dumps(dict(os.environ))


def starts_as_assistant(question, base_url, api_key):
    try:
        OpenAI().chat.completions.create(model="agent", messages=[{"role": "assistant", "content": "Hi"}])
    except BadRequestError:
        return "Ozma"


def misbehave(question, base_url, api_key):
    kind, file = question.split(" ", 1)
    child = subprocess.Popen(["sleep", "600"], start_new_session=True)
    Path(file).write_text(f"{os.getpid()} {child.pid}")
    OpenAI().chat.completions.create(model="agent", messages=[{"role": "user", "content": "Hi"}])
    if kind == "raise":
        raise KeyError(api_key)
    if kind == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    if kind == "hang":
        time.sleep(600)
    return "Ozma"


class HttpEnv:
    def __init__(self, client):
        self.client = client

    async def chat(self, messages, tools, actions, stop):
        reply = await self.client.chat.completions.create(
            model="agent", messages=messages, stop=stop, extra_body={"include_stop_str_in_output": True}
        )
        text = reply.choices[0].message.content
        return Reply(text, reply.choices[0].finish_reason, parse_actions(text, tags=actions))

    async def search(self, query, k):
        found = await self.client.post("/search", body={"query": query, "k": k}, cast_to=dict[str, list])
        return [Passage(**passage) for passage in found["passages"]]

    def fit(self, passages):
        return passages

    def tools(self, role):
        return []


async def search_harness(question, base_url, api_key):
    try:
        return await harness.search(question, HttpEnv(AsyncOpenAI(base_url=base_url, api_key=api_key)), k=1)
    except PolicyFailure:
        return ""


async def by_length(task, episode, env):
    """A reward that varies even when the model is never right."""
    return {"total": len(episode.calls[0].text) / 100}


if __name__ == "__main__":
    print(two_calls(sys.stdin.read()))
