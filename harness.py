"""The agents. Each is `async (question, env) -> answer`, sees only text, and knows nothing of training.

`central` decides over a memory stack while specialists do the work; `search` is one agent with tags;
`rag` and `direct` are the baselines. To write your own, start from `search`.

`env.chat` asks the model that serves a role, and only the policy's roles are trained: by default
`agent` and `central`, while `researcher` and `reporter` are frozen. A reply's `actions` are its tool calls
and tags, such as `delegate` or `<search>`. Their names are what CAPO routes apart from the rest of the reply.
"""

import asyncio
import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, get_args

from pydantic import AfterValidator, NonNegativeInt, PositiveInt

from nanocapo.actions import defuse, run_tool
from nanocapo.config import Plug
from nanocapo.errors import PolicyFailure, UserError
from nanocapo.plugins import describe, load_plug
from nanocapo.records import Action, Env, Message, Passage, Reply

CENTRAL_PROMPT = "You lead a research team. Read your memory, then act. Finish with a short answer."
RESEARCHER_PROMPT = "You are a researcher. Report briefly what the sources say about the task."
REPORTER_PROMPT = "You are a reporter. Write what the task asks for, briefly, from the evidence alone."
SEARCH_PROMPT = (
    "Answer the question. You may reason in <think></think>. To look something up, write "
    "<search>query</search>, and results come back in <information></information>. "
    "End with <answer>a few words</answer>."
)
RAG_PROMPT = "Answer the question from the passages, in a few words."
DIRECT_PROMPT = "Answer the question in a few words."
_MAX_QUERIES = 4  # in one <search>

CentralAction = Literal["think", "plan", "delegate", "backtrack", "reflect", "summarize", "finish"]
ResearcherMode = Literal["agent", "read", "lookup"]
# A specialist is a documented `async (task, env) -> report`. With a parameter `memory`, it gets the stack.
Specialist = Annotated[Plug, AfterValidator(lambda plug: load_plug(plug, "specialist", {}, 2, ["memory"]))]


def conversation(system: str, user: str) -> list[Message]:
    return [{"role": "system", "content": system}, {"role": "user", "content": user}]


def show(passages: Sequence[Passage], env: Env, numbered: bool = False) -> str:
    """Passages as the model reads them: cut to the budget, and with any tags in them broken."""
    lines = []
    for number, passage in enumerate(env.fit(passages), 1):
        line = defuse(f"{passage.title}: {passage.text}" if passage.title else passage.text)
        lines.append(f"[{number}] {line}" if numbered else line)
    return "\n".join(lines) or "No results."


def user_tools(env: Env, role: str, taken: Sequence[str]) -> list[Callable[..., Any]]:
    """Those that the config lists under a role. One named like an action of ours would never run."""
    for tool in env.tools(role):
        if tool.__name__ in taken:
            raise UserError(f"{tool.__name__} is already an action of the {role}; rename the tool")
    return env.tools(role)


async def direct(question: str, env: Env, role: str = "agent") -> str:
    reply = await env.chat(conversation(DIRECT_PROMPT, question), role=role)
    return reply.conclusion


async def rag(question: str, env: Env, k: PositiveInt = 3, role: str = "agent") -> str:
    passages = await env.search(question, k)
    return await read(question, passages, env, role)


async def read(question: str, passages: Sequence[Passage], env: Env, role: str) -> str:
    messages = conversation(RAG_PROMPT, f"{show(passages, env)}\n\nQuestion: {question}")
    reply = await env.chat(messages, role=role)
    return reply.conclusion


async def search(
    question: str, env: Env, turns: PositiveInt = 4, k: PositiveInt = 3, prompt: str = SEARCH_PROMPT
) -> str:
    """One agent that thinks, searches and answers. Tools listed under the `agent` role are offered too."""
    messages = conversation(prompt, question)
    tags = ["think", "search", "answer"]
    tools = user_tools(env, "agent", tags)
    for _ in range(turns):
        reply = await env.chat(messages, tools=tools, actions=tags, stop=["</search>", "</answer>"])
        actions = [action for action in reply.actions if action.name != "think"]
        if not actions or (actions[0].error and not tools):  # a tool's error goes back as its result
            raise _unreadable(reply)
        results = []
        for action in actions:
            if action.name == "answer":
                return action.text
            if action.name == "search":
                passages = await _search_each_line(action.text, k, env)
                results.append(show(passages, env))
            else:
                result = await run_tool(action, tools)
                results.append(defuse(result or "Done."))
        observation = "\n".join(results)
        messages.append({"role": "assistant", "content": reply.text})
        messages.append({"role": "user", "content": f"<information>{observation}</information>"})
    raise PolicyFailure("out_of_turns")


async def _search_each_line(text: str, k: int, env: Env) -> list[Passage]:
    queries = [line for line in text.splitlines() if line.strip()]
    searches = [env.search(query, k) for query in queries[:_MAX_QUERIES]]
    by_id = {}
    for hits in await asyncio.gather(*searches):
        for passage in hits:
            by_id[passage.id] = passage
    return list(by_id.values())


def _unreadable(reply: Reply) -> PolicyFailure:
    """It ends the episode with no answer. The episode is still scored, so the policy learns from it."""
    return PolicyFailure("length" if reply.finish == "length" else "malformed")


async def central(
    question: str,
    env: Env,
    turns: PositiveInt = 12,
    actions: Sequence[CentralAction] = get_args(CentralAction),
    researcher: ResearcherMode = "agent",
    researcher_turns: PositiveInt = 8,
    k: PositiveInt = 3,
    retries: NonNegativeInt = 1,
    prompt: str = CENTRAL_PROMPT,
    specialists: dict[str, Specialist | None] | None = None,
    tags: bool = False,
    plain_answer: bool = False,
) -> str:
    """Harness-RL's central agent. Each prompt is rendered afresh from the stack, so actions rewrite it.

    `specialists` join or replace the two defaults. `retries` replies with no readable action are forgiven.
    With `tags`, a small model writes <researcher>task</researcher> or <finish>answer</finish>, and no JSON.
    With `plain_answer`, a whole reply that calls no tool is the answer.
    """
    research = functools.partial(run_researcher, mode=researcher, turns=researcher_turns, k=k)
    members: dict[str, Any] = {"researcher": research, "reporter": run_reporter, **(specialists or {})}
    team = Team(env, {name: member for name, member in members.items() if member})
    offered = user_tools(env, "central", actions)
    tools = [getattr(team, name) for name in (("delegate", "finish") if tags else actions)] + offered
    if specialists or tags:
        prompt += team.introduce(tags)
    for _ in range(turns):
        if tags:
            names = [*team.specialists, "finish"]
            messages = conversation(prompt, f"{question}\n{team.render()}")
            stop = [f"</{name}>" for name in names]
            reply = await env.chat(messages, role="central", tools=offered, actions=names, stop=stop)
            reply.actions = list(map(team.as_tool_call, reply.actions))
        else:  # the question comes last: the memory above it then grows as a prefix, which the trie shares
            messages = conversation(prompt, f"Memory:\n{team.render()}\nQuestion: {question}")
            reply = await env.chat(messages, role="central", tools=tools)
        if plain_answer and not reply.actions and reply.finish != "length":
            return reply.conclusion
        readable = any(not action.error for action in reply.actions)

        # Each action starts on the stack that the last left. Delegates run in parallel, and report last.
        # `run_tool` sets `action.error` if the tool refuses its arguments.
        results = await asyncio.gather(*(run_tool(action, tools) for action in reply.actions))
        for action, result in zip(reply.actions, results):
            if action.error:
                team.stack.append(Entry("error", str(result)))
            elif result is not None:
                kind = "report" if action.name == "delegate" else action.name
                team.stack.append(Entry(kind, result))
        # A process reward scores this one call, here for its form; see losses.py.
        all_ran = not any(action.error for action in reply.actions)
        reply.process_reward = float(readable and all_ran)

        if team.answer is not None:
            return team.answer
        if not readable:
            if retries == 0:
                raise _unreadable(reply)
            retries -= 1
        if not reply.actions:
            team.stack.append(Entry("error", "Reply with a tag." if tags else "Reply with a tool call."))
    raise PolicyFailure("out_of_turns")


@dataclass
class Entry:
    kind: str
    text: str


@dataclass
class Team:
    """The central agent's memory and actions. The model reads each action's docstring."""

    env: Env
    specialists: dict[str, Callable[..., Any]]
    stack: list[Entry] = field(default_factory=list)
    answer: str | None = None

    def introduce(self, tags: bool) -> str:
        text = "" if tags else "\nYou can delegate to these agents, and no others:"
        for name, specialist in self.specialists.items():
            usage = f"<{name}>task</{name}>" if tags else name
            text += f"\n{usage}: {describe(specialist)}"
        return f"{text}\n<finish>answer</finish>" if tags else text

    def as_tool_call(self, action: Action) -> Action:
        if action.name in self.specialists:
            return Action("delegate", {"agent": action.name, "task": action.text})
        return Action("finish", {"answer": action.text}) if action.name == "finish" else action

    def render(self) -> str:
        text = ""
        for number, entry in enumerate(self.stack, 1):
            text += f"[{number}] {entry.kind}: {defuse(entry.text)}\n"
        return text

    def think(self, note: str) -> None:
        """Add a note to memory."""
        self.stack.append(Entry("note", note))

    def plan(self, steps: str) -> None:
        """Set the plan, replacing the old one."""
        self.stack = [entry for entry in self.stack if entry.kind != "plan"]
        self.stack.append(Entry("plan", steps))

    async def delegate(self, agent: str, task: str) -> str:
        """Give a task to the researcher, who searches, or the reporter, who writes from memory."""
        if agent not in self.specialists:
            raise ValueError(f"agent must be {' or '.join(self.specialists)}")
        specialist = self.specialists[agent]
        if "memory" in inspect.signature(specialist).parameters:
            specialist = functools.partial(specialist, memory=self.render())
        report = await self.env.delegate(agent, specialist, task)
        return f"({task}) {report}"

    def backtrack(self, entry: int) -> None:
        """Forget everything after this entry. 0 forgets all."""
        self._check([entry], lowest=0)
        del self.stack[entry:]

    def reflect(self, wrong: list[int], correction: str) -> None:
        """Remove the entries that are wrong, and note the correction."""
        self._check(wrong)
        self.stack = [entry for number, entry in enumerate(self.stack, 1) if number not in wrong]
        self.stack.append(Entry("correction", correction))

    def summarize(self, through: int, summary: str) -> None:
        """Replace the entries up to and including this one by a summary."""
        self._check([through])
        self.stack[:through] = [Entry("summary", summary)]

    def finish(self, answer: str) -> None:
        """Give the final answer."""
        if self.answer is None:
            self.answer = answer

    def _check(self, numbers: list[int], lowest: int = 1) -> None:
        for number in numbers:
            if not lowest <= number <= len(self.stack):
                raise ValueError(f"there is no entry {number}")


async def run_researcher(task: str, env: Env, mode: ResearcherMode, turns: int, k: int) -> str:
    """Searches the library."""
    # `agent` searches as it sees fit. `read` answers from one search for the task; `lookup` returns it.

    async def search(query: str) -> str:
        """Search the library."""
        passages = await env.search(query, k)
        return show(passages, env)

    if mode == "lookup":
        return await search(task)
    if mode == "read":
        passages = await env.search(task, k)
        return await read(task, passages, env, "researcher")
    tools: list[Callable[..., Any]] = [search, *user_tools(env, "researcher", ["search"])]
    messages = conversation(RESEARCHER_PROMPT, f"Task: {task}")
    for _ in range(turns):
        reply = await env.chat(messages, role="researcher", tools=tools)
        if not reply.actions:
            return reply.conclusion
        results = await asyncio.gather(*(run_tool(action, tools) for action in reply.actions))
        messages.append({"role": "assistant", "content": reply.text})
        for result in results:
            messages.append({"role": "tool", "content": defuse(result or "Done.")})
    return "The researcher ran out of turns."


async def run_reporter(task: str, env: Env, memory: str) -> str:
    """Writes from your memory."""
    messages = conversation(REPORTER_PROMPT, f"Evidence:\n{memory}\nTask: {task}")
    reply = await env.chat(messages, role="reporter")
    return reply.conclusion


HARNESSES: dict[str, Callable[..., Any]] = {
    "central": central,
    "search": search,
    "rag": rag,
    "direct": direct,
}
