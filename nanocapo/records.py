"""What flows through the loop: tasks in, episodes of calls out, and the `Env` that a harness sees."""

import operator
from collections.abc import Awaitable, Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import takewhile
from pathlib import Path
from typing import Any, Protocol

from nanocapo.errors import UserError
from nanocapo.storage import read_rows, write_rows
from nanocapo.syntaxes import conclusion

Message = dict[str, Any]  # OpenAI's shape: role, content, and perhaps tool_calls or tool_call_id
Tool = Callable[..., Any] | dict[str, Any]  # a typed, documented function, or an OpenAI tool schema

ARGS, ACTION = 0, 1  # the routes of a sampled token; `capo.routes` may add more
EPISODE_VERSION = 2  # in 1, every call held its whole history


@dataclass(frozen=True)
class Passage:
    id: str
    title: str
    text: str
    score: float = 0.0


@dataclass
class Task:
    id: str
    question: str
    answers: list[str]  # any one of them is right
    dataset: str = ""  # scores are given per data set
    supporting_ids: list[str] = field(default_factory=list)  # gold evidence, where the file has it
    supporting_titles: list[str] = field(default_factory=list)
    extra: dict[str, Any] = field(default_factory=dict)  # the row's other columns

    @property
    def answer_parts(self) -> list[list[str]]:
        """The accepted forms of each part of the answer. Only a cloze task has several: its masks."""
        return [[mask] for mask in self.extra.get("masks", [])] or [self.answers]


@dataclass
class Action:
    """A tool call or a tag, found in sampled text."""

    name: str
    arguments: dict[str, Any] = field(default_factory=dict)  # of a tool call
    text: str = ""  # between the tags
    spans: list[tuple[int, int]] = field(default_factory=list)  # where its name stands in the reply
    error: str = ""  # why it cannot be run, in words that the model can be shown
    extent: tuple[int, int] = field(default=(0, 0), compare=False)  # where all of it stands in the reply


@dataclass
class Reply:
    text: str  # includes the stop string, if one ended it; never the end-of-turn token
    finish: str = "eos"  # eos, stop (a stop string) or length
    actions: list[Action] = field(default_factory=list)
    prompt_tokens: int = 0
    reply_tokens: int = 0
    process_reward: float | None = None  # a harness may set this
    open_thought: str = ""  # the mark that closes a thought which the chat template opened, such as </think>

    @property
    def conclusion(self) -> str:
        """The text without the reasoning that a thinking model puts first."""
        return conclusion(self.text, self.open_thought)


@dataclass
class Turn:
    """What a harness asked of the policy, as a teacher sees it when it writes the reply instead."""

    role: str
    messages: list[Message]
    tools: list[dict[str, Any]]  # OpenAI tool schemas
    actions: list[str]  # tag names
    stop: list[str]

    @property
    def tool_parameters(self) -> dict[str, Any]:
        """Each tool's name, and the JSON schema of its arguments."""
        functions = [tool["function"] for tool in self.tools]
        return {function["name"]: function.get("parameters") or {} for function in functions}


@dataclass
class Call:
    """One request to a model, with the exact ids that it saw and sampled (none from an endpoint)."""

    role: str
    session: str
    parent: int | None  # index of the call that led to this one
    messages: list[Message]
    trained: bool = False  # the policy's, and so it carries loss
    text: str = ""
    finish: str = ""
    actions: list[str] = field(default_factory=list)  # names, in order; "malformed" for a broken one
    prompt_tokens: int = 0
    reply_tokens: int = 0
    prompt_ids: list[int] = field(default_factory=list)
    sampled_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)  # the sampler's; none for a demonstration
    routes: list[int] = field(default_factory=list)  # ACTION or ARGS, per sampled id
    pieces: list[str] = field(default_factory=list)  # the text of each sampled id, for display
    process_reward: float | None = None  # the harness's, which a reward function may change
    advantage: float = 0.0
    only_thought: bool = False  # it never got past its reasoning


@dataclass
class Search:
    query: str
    passages: list[Passage]
    after: int = 0  # how many calls the episode had begun by then
    call: int | None = None  # index of the call whose reply led to it
    skipped: list[str] = field(default_factory=list)  # ids that the harness asked not to get


@dataclass
class Delegation:
    specialist: str
    task: str
    report: str = ""


@dataclass
class Episode:
    task_id: str
    question: str
    answers: list[str] = field(default_factory=list)
    group: int = 0  # the draw that it belongs to: two draws of one task are two groups
    status: str = "ok"  # or the policy's failure (malformed, out_of_turns, length), or void
    error: str = ""  # what voided it
    answer: str = ""
    reward: float | None = None  # None until scored, and for ever if void
    reward_parts: dict[str, float] = field(default_factory=dict)
    calls: list[Call] = field(default_factory=list)
    searches: list[Search] = field(default_factory=list)
    delegations: list[Delegation] = field(default_factory=list)
    passages_cut: int = 0  # by the observation budget
    overlapped: bool = False  # two policy calls were in flight at once, so its tokens have no one order
    notes: dict[str, Any] = field(default_factory=dict)
    services: list[str] = field(default_factory=list)  # the retriever and roles that it or its reward used

    @property
    def void(self) -> bool:
        return self.status == "void"

    @property
    def passages(self) -> list[Passage]:
        """All that its searches fetched, in order."""
        return [passage for search in self.searches for passage in search.passages]

    @property
    def trained_calls(self) -> list[Call]:
        return [call for call in self.calls if call.trained and call.sampled_ids]

    @property
    def trained_roles(self) -> frozenset[str]:
        return frozenset(call.role for call in self.trained_calls)


class Env(Protocol):
    """All that a harness can reach. It holds text only: no gold answer, token or tensor."""

    seed: int  # for random choices that a rerun should repeat; each episode has its own

    @property
    def notes(self) -> dict[str, Any]:
        """JSON values, saved with the episode."""

    async def chat(
        self,
        messages: Sequence[Message],
        *,
        role: str = "agent",
        session: str | None = None,
        tools: Sequence[Tool] = (),
        actions: Sequence[str] = (),
        stop: Sequence[str] = (),
        max_tokens: int | None = None,
        schema: dict[str, Any] | None = None,
    ) -> Reply:
        """Ask the model that serves `role`.

        `tools` are offered as tool calls and `actions` are tag names; both are parsed into the reply's
        `actions`. `schema` asks an endpoint for JSON of that shape, and other models ignore it.
        A last assistant message with `"prefix": True` is continued, and does not end a turn.
        Raises PolicyFailure("length") if the prompt leaves no room for a reply.
        """

    async def search(self, query: str, k: int = 3, skip: Collection[str] = ()) -> list[Passage]:
        """Up to `k` passages, best first, passing over those whose ids are in `skip`."""

    async def delegate(self, name: str, specialist: Callable[[str, "Env"], Awaitable[Any]], task: str) -> str:
        """The report of a specialist, which works in a session of its own. The episode records both."""

    async def batched(self, function: Callable[[list[Any]], list[Any]], request: Hashable) -> Any:
        """`function([request])[0]`, for a model of your own. Episodes share its calls, as they do searches.

        A request is computed once in a rollout, however many ask it.
        """

    def fit(self, passages: Sequence[Passage]) -> list[Passage]:
        """The same passages, their texts cut so that together they fit `budget.observation` tokens."""

    def tools(self, role: str) -> list[Callable[..., Any]]:
        """The functions that the config lists under `role`. One with a parameter `env` is given this."""

    @property
    def roles(self) -> list[str]:
        """The names that `chat` accepts as `role`."""


def group_episodes(episodes: Iterable[Episode]) -> list[list[Episode]]:
    groups: dict[int, list[Episode]] = {}
    for episode in episodes:
        groups.setdefault(episode.group, []).append(episode)
    return list(groups.values())


def write_episodes(path: Path | str, episodes: Iterable[Episode]) -> None:
    try:
        write_rows(Path(path), map(_row, episodes), EPISODE_VERSION)
    except TypeError as error:
        raise UserError(f"an episode cannot be saved ({error}); keep only JSON values in env.notes") from None


def read_episodes(path: Path | str) -> list[Episode]:
    """The episodes of one file, or of every .jsonl file in a folder."""
    path = Path(path)
    if not path.exists():
        raise UserError(f"{path} does not exist; name a stage's episodes folder")
    files = sorted(path.glob("*.jsonl")) if path.is_dir() else [path]
    try:
        return [_episode(row) for file in files for row in read_rows(file, EPISODE_VERSION, whole=True)]
    except (TypeError, ValueError, LookupError) as error:
        raise UserError(f"{path} does not hold episodes ({error}); name a stage's episodes folder") from None


def _row(episode: Episode) -> dict[str, Any]:
    """A call leaves out the history that it shares with its parent, which would grow as turns squared."""
    calls = []
    for call in episode.calls:
        row = dict(vars(call))
        if call.parent is not None:
            row["since_parent"] = {}
            for name in ("messages", "prompt_ids"):
                whole = row.pop(name)
                same = map(operator.eq, whole, getattr(episode.calls[call.parent], name))
                shared = sum(takewhile(bool, same))
                row["since_parent"][name] = [shared, whole[shared:]]
        calls.append(row)
    return asdict(replace(episode, calls=[])) | {"calls": calls}


def _episode(row: dict[str, Any]) -> Episode:
    calls: list[Call] = []
    for call in map(dict, row["calls"]):
        for name, (shared, rest) in call.pop("since_parent", {}).items():
            call[name] = getattr(calls[call["parent"]], name)[:shared] + rest
        calls.append(Call(**call))
    searches = [Search(**s | {"passages": [Passage(**p) for p in s["passages"]]}) for s in row["searches"]]
    delegations = [Delegation(**delegation) for delegation in row.get("delegations", [])]
    return Episode(**{**row, "calls": calls, "searches": searches, "delegations": delegations})
