"""The agents. Each is `async (question, env) -> answer`, sees only text, and knows nothing of training.

`central` decides over a memory stack while specialists do the work; `search` is one agent with tags;
`rag` and `direct` are the baselines. To write your own, start from `search`.
"""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from pydantic import NonNegativeInt, PositiveInt

from support.actions import defuse, run_tool
from support.errors import PolicyFailure, UserError
from support.records import Env, Message, Passage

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

CentralAction = Literal["think", "plan", "delegate", "backtrack", "reflect", "summarize", "finish"]
ResearcherMode = Literal["agent", "read", "lookup"]


def conversation(system: str, user: str) -> list[Message]:
    return [{"role": "system", "content": system}, {"role": "user", "content": user}]


def show(passages: Sequence[Passage], env: Env, numbered: bool = False) -> str:
    """Passages as the model reads them: cut to the budget, and with any tags in them broken."""
    lines = [defuse(f"{p.title}: {p.text}" if p.title else p.text) for p in env.fit(passages)]
    if numbered:
        lines = [f"[{number}] {line}" for number, line in enumerate(lines, 1)]
    return "\n".join(lines) or "No results."


def user_tools(env: Env, role: str, taken: Sequence[str]) -> list[Callable[..., Any]]:
    """Those that the config lists under a role. One named like an action of ours would never run."""
    for tool in env.tools(role):
        if tool.__name__ in taken:
            raise UserError(f"{tool.__name__} is already an action of the {role}; rename the tool")
    return env.tools(role)


async def direct(question: str, env: Env, role: str = "agent") -> str:
    return (await env.chat(conversation(DIRECT_PROMPT, question), role=role)).conclusion


async def rag(question: str, env: Env, k: PositiveInt = 3, role: str = "agent") -> str:
    return await read(question, await env.search(question, k), env, role)


async def read(
    question: str, passages: Sequence[Passage], env: Env, role: str, session: str | None = None
) -> str:
    messages = conversation(RAG_PROMPT, f"{show(passages, env)}\n\nQuestion: {question}")
    return (await env.chat(messages, role=role, session=session)).conclusion


async def search(
    question: str, env: Env, turns: PositiveInt = 4, k: PositiveInt = 3, prompt: str = SEARCH_PROMPT
) -> str:
    """One agent that thinks, searches and answers. Tools listed under the `agent` role are offered too."""
    messages, tags = conversation(prompt, question), ["think", "search", "answer"]
    tools = user_tools(env, "agent", tags)
    for _ in range(turns):
        reply = await env.chat(messages, tools=tools, actions=tags, stop=["</search>", "</answer>"])
        acts = [action for action in reply.actions if action.name != "think"]
        if not acts or (acts[0].error and not tools):
            raise PolicyFailure("length" if reply.finish == "length" else "malformed")
        results = []
        for action in acts:
            if action.name == "answer":
                return action.text
            if action.name == "search":  # a line a query
                queries = [line for line in action.text.splitlines() if line.strip()][:4]
                hits = await asyncio.gather(*(env.search(query, k) for query in queries))
                results.append(show(list({p.id: p for found in hits for p in found}.values()), env))
            else:
                results.append(defuse(await run_tool(action, tools) or "Done."))
        observation = "<information>{}</information>".format("\n".join(results))
        messages += [{"role": "assistant", "content": reply.text}, {"role": "user", "content": observation}]
    raise PolicyFailure("out_of_turns")


async def central(
    question: str,
    env: Env,
    turns: PositiveInt = 12,
    actions: Sequence[CentralAction] = get_args(CentralAction),
    researcher: ResearcherMode = "agent",
    researcher_turns: PositiveInt = 8,
    k: PositiveInt = 3,
    retries: NonNegativeInt = 1,
) -> str:
    """Harness-RL's central agent. Each prompt is rendered afresh from the stack, so actions rewrite it.

    `retries` is how many replies with no readable action are forgiven.
    """
    team = Team(env, researcher, researcher_turns, k)
    tools = [getattr(team, name) for name in actions] + user_tools(env, "central", actions)
    for _ in range(turns):
        # The question comes last: the memory above it then grows as a prefix, which the trie shares.
        messages = conversation(CENTRAL_PROMPT, f"Memory:\n{team.render()}\nQuestion: {question}")
        reply = await env.chat(messages, role="central", tools=tools)
        readable = any(not action.error for action in reply.actions)

        # Stack actions take effect in order; delegates then run in parallel, and report in order.
        results = await asyncio.gather(*(run_tool(action, tools) for action in reply.actions))
        for action, result in zip(reply.actions, results):
            if result is not None:
                kind = "error" if action.error else "report" if action.name == "delegate" else action.name
                team.stack.append(Entry(kind, result))
        reply.process_reward = float(readable and not any(action.error for action in reply.actions))

        if team.answer is not None:
            return team.answer
        if not readable and (retries := retries - 1) < 0:
            raise PolicyFailure("length" if reply.finish == "length" else "malformed")
        if not reply.actions:
            team.stack.append(Entry("error", "Reply with a tool call."))
    raise PolicyFailure("out_of_turns")


@dataclass
class Entry:
    kind: str
    text: str


@dataclass
class Team:
    """The central agent's memory and actions. The model reads each action's docstring."""

    env: Env
    researcher_mode: ResearcherMode
    researcher_turns: int
    k: int
    stack: list[Entry] = field(default_factory=list)
    answer: str | None = None
    sessions: int = 0

    def render(self) -> str:
        return "".join(f"[{number}] {e.kind}: {defuse(e.text)}\n" for number, e in enumerate(self.stack, 1))

    def think(self, note: str) -> None:
        """Add a note to memory."""
        self.stack.append(Entry("note", note))

    def plan(self, steps: str) -> None:
        """Set the plan, replacing the old one."""
        self.stack = [entry for entry in self.stack if entry.kind != "plan"] + [Entry("plan", steps)]

    async def delegate(self, agent: str, task: str) -> str:
        """Give a task to the researcher, who searches, or the reporter, who writes from memory."""
        if agent not in ("researcher", "reporter"):
            raise ValueError("agent must be researcher or reporter")
        self.sessions += 1
        session = f"{agent}-{self.sessions}"
        if agent == "reporter":
            report = await reporter(task, self.render(), self.env, session)
        else:
            report = await researcher(
                task, self.env, session, self.researcher_mode, self.researcher_turns, self.k
            )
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


async def researcher(task: str, env: Env, session: str, mode: ResearcherMode, turns: int, k: int) -> str:
    """`agent` searches as it sees fit. `read` answers from one search for the task; `lookup` returns it."""

    async def search(query: str) -> str:
        """Search the library."""
        return show(await env.search(query, k), env)

    if mode == "lookup":
        return await search(task)
    if mode == "read":
        return await read(task, await env.search(task, k), env, "researcher", session)
    tools: list[Callable[..., Any]] = [search, *user_tools(env, "researcher", ["search"])]
    messages = conversation(RESEARCHER_PROMPT, f"Task: {task}")
    for _ in range(turns):
        reply = await env.chat(messages, role="researcher", session=session, tools=tools)
        if not reply.actions:
            return reply.conclusion
        results = await asyncio.gather(*(run_tool(action, tools) for action in reply.actions))
        messages.append({"role": "assistant", "content": reply.text})
        messages += [{"role": "tool", "content": defuse(result or "Done.")} for result in results]
    return "The researcher ran out of turns."


async def reporter(task: str, evidence: str, env: Env, session: str) -> str:
    messages = conversation(REPORTER_PROMPT, f"Evidence:\n{evidence}\nTask: {task}")
    return (await env.chat(messages, role="reporter", session=session)).conclusion


HARNESSES: dict[str, Callable[..., Any]] = {
    "central": central,
    "search": search,
    "rag": rag,
    "direct": direct,
}
