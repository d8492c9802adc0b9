"""Demonstrations for agents_sdk.py, which a model too small to call tools untrained needs first."""

from nanocapo.actions import tool_call
from nanocapo.records import Env, Episode, Task, Turn


async def teacher(task: Task, episode: Episode, turn: Turn, env: Env) -> str:
    last = turn.messages[-1]
    if turn.role == "researcher":
        return last["content"] if last["role"] == "tool" else tool_call("search", query=last["content"])
    return (
        task.answers[0] if last["role"] == "tool" else tool_call("research", input=task.supporting_titles[0])
    )
