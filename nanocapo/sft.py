"""An SFT stage's data: a teacher plays episodes in the real harness, and the good ones make the batches.

A teacher is `async (task, episode, turn, env) -> str`, and writes one reply in the policy's place.
"""

import json
import math
import random
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, Literal

from pydantic import PositiveInt

from nanocapo.actions import MALFORMED, defuse, parse_actions, tool_call, unlisted
from nanocapo.capo import label_routes
from nanocapo.chat import ReplyText
from nanocapo.config import Config, Share
from nanocapo.data.files import read_table
from nanocapo.data.layouts import page_key, published_steps
from nanocapo.data.tasks import epoch_slice
from nanocapo.distributed import broadcast_from_main
from nanocapo.errors import PolicyFailure, UserError
from nanocapo.harness import conversation
from nanocapo.plugins import load_plug
from nanocapo.records import Call, Env, Episode, Message, Passage, Task, Turn, read_episodes, write_episodes
from nanocapo.rewards import span_match
from nanocapo.rollout import TaskDraw, Teacher, rollout
from nanocapo.runtime import LocalModel, Runtime
from nanocapo.sampler import Request
from nanocapo.search.terms import page_name
from nanocapo.storage import file_hash, read_json, remove, write_json

PART = 512  # questions tried between saves: a large teacher's work should outlast a kill
PLANNER_PROMPT = (
    "Plan in two sentences how to answer by searching. On a last line, write the first search query."
)
REWRITER_PROMPT = "Rewrite this search query in up to three different ways, one a line. Write nothing else."
OBSERVER_PROMPT = (
    "Say in two sentences what the search results show. On a last line, write either "
    "'Search: ' and a query for what is still missing, or 'Answer: ' and the answer alone."
)


async def scripted(
    task: Task,
    episode: Episode,
    turn: Turn,
    env: Env,
    queries: Sequence[Literal["title", "question"]] = ("title", "question"),
    k: PositiveInt = 1,
    stop_early: Share = 0.0,
    guess: bool = True,
) -> str:
    """Search until the gold evidence is found, then give the gold answer, in the turn's own syntax.

    A query is the question, or the title of missing evidence that the agent has already seen named: the first
    kind in `queries` that finds some in its top `k`. On a share `stop_early` of questions it gives up after
    one search and answers with the next title, which leaves RL something to learn. `guess: false` drops
    the episodes in which the answer is nowhere in the agent's own prompt.
    """
    tools = turn.tool_parameters
    if turn.role in ("reporter", "researcher"):
        latest = turn.messages[-1]["content"]
        if "search" in tools and len(turn.messages) == 2:
            return tool_call("search", query=latest.removeprefix("Task: "))
        return _report(task, latest)

    answer = task.answers[0]
    # A tag would join the word beside it, and hide an answer that ends a passage.
    prompt = [re.sub(r"</?\w+>", " ", message["content"]) for message in turn.messages[1:]]
    unfounded = not guess and not _holds_answer(task, prompt)
    delegates = "delegate" in tools or "researcher" in turn.actions
    if not delegates and "search" not in turn.actions:  # a reader
        if unfounded:
            raise PolicyFailure("no_evidence")
        return answer

    seen = episode.passages
    missing = missing_evidence(task, seen)
    in_passages = _holds_answer(task, [passage.text for passage in seen])
    gives_up = random.Random(task.id).random() < stop_early
    if seen and missing and gives_up:
        answer = missing[0] or "unknown"
    elif query := await next_query(task, seen, env, queries, k):
        return _ask(turn, query)
    elif unfounded or (missing and not in_passages):
        raise PolicyFailure("no_evidence")  # an answer from nowhere would teach the model to guess
    return _finish(turn, answer)


def _ask(turn: Turn, query: str) -> str:
    if "delegate" in turn.tool_parameters:
        return tool_call("delegate", agent="researcher", task=query)
    tag = "researcher" if "researcher" in turn.actions else "search"
    return f"<{tag}>{query}</{tag}>"


def _finish(turn: Turn, answer: str) -> str:
    if "finish" in turn.tool_parameters:
        return tool_call("finish", answer=answer)
    tag = "finish" if "finish" in turn.actions else "answer"
    return f"<{tag}>{answer}</{tag}>"


async def steps(task: Task, episode: Episode, turn: Turn, env: Env, whole: Share = 0.0) -> str:
    """Give a researcher the data set's own steps, each filled in with what it has really reported so far.

    The answer is the last report, or for a comparison the gold one. A share `whole` of MuSiQue's questions
    are asked whole instead, so that RL can try both ways; one search seldom answers 2Wiki's. A question with
    no steps gets the scripted teacher.
    """
    plan = published_steps(task)
    if not plan or turn.role != "central":
        return await scripted(task, episode, turn, env, k=2)
    is_chain = span_match(plan[-1][1], task.answers) and "#" in plan[-1][0]
    is_musique = "question_decomposition" in (task.extra.get("metadata") or {}) | task.extra
    if is_chain and is_musique and random.Random(task.id).random() < whole:
        plan = [(task.question, task.answers[0])]
    reports = [delegation.report for delegation in episode.delegations]
    if len(reports) >= len(plan):
        return _finish(turn, reports[-1] if is_chain else task.answers[0])
    question, _ = plan[len(reports)]
    for number, report in enumerate(reports, 1):
        question = question.replace(f"#{number}", report)
    return _ask(turn, question)


def _holds_answer(task: Task, texts: Sequence[str]) -> bool:
    """Whether each part of the answer (each mask, for a masked task) is in some text."""
    return all(any(span_match(text, forms) for text in texts) for forms in task.answer_parts)


def missing_evidence(task: Task, seen: Sequence[Passage]) -> list[str]:
    """The titles ("" if unknown) of the gold passages not among `seen`. A file gives ids, titles or both."""
    ids = task.supporting_ids
    titles = task.supporting_titles
    if ids:
        if len(titles) != len(ids):
            titles = [""] * len(ids)
        found = {passage.id for passage in seen}
        return [title for id, title in zip(ids, titles) if id not in found]
    if titles:
        found = {page_key(passage.title) for passage in seen}
        return [title for title in titles if page_key(title) not in found]
    # With neither, any passage that holds the answer is the evidence.
    return [] if _holds_answer(task, [passage.text for passage in seen]) else [""]


def adds_evidence(task: Task, seen: list[Passage], new: list[Passage]) -> bool:
    return missing_evidence(task, seen + new) != missing_evidence(task, seen)


async def next_query(task: Task, seen: list[Passage], env: Env, kinds: Sequence[str], k: int) -> str | None:
    """The first query, of the given kinds, whose top `k` holds some missing evidence."""
    if not (missing := missing_evidence(task, seen)):
        return None
    known = " ".join([task.question, *(passage.text for passage in seen)])
    options = {"question": [task.question], "title": []}
    for title in missing:
        name = page_name(title) if title.endswith(")") else title
        if name and span_match(known, [name]):
            options["title"].append(name)
    for kind in kinds:
        for query in options[kind]:
            hits = await env.search(query, k)
            if adds_evidence(task, seen, hits):
                return query
    return None


def _report(task: Task, sources: str) -> str:
    """The sentences that hold the answer or name other evidence."""
    evidence, *_ = re.split(r"\nTask: |\n\nQuestion: ", sources)
    sentences = re.split(r"(?<=[.!?])\s+|\n+", evidence)
    wanted = [*task.answers, *task.supporting_titles[1:]]
    telling = [sentence for sentence in sentences if span_match(sentence, wanted)]
    return " ".join(telling[:2]) or "The sources do not say."


async def model(task: Task, episode: Episode, turn: Turn, env: Env, role: str = "teacher") -> str:
    """Whatever serves `role`, often a larger model at an endpoint, answers in the policy's place."""
    reply = await env.chat(turn.messages, role=role, tools=turn.tools, actions=turn.actions, stop=turn.stop)
    if reply.finish == "length":  # written down, it would end its turn in mid-sentence
        raise PolicyFailure("length")
    return reply.text


async def team(task: Task, episode: Episode, turn: Turn, env: Env, role: str = "teacher") -> str:
    """Three specialists whose work is written down as one agent's turn in the `search` harness.

    Each is served by `roles.planner`, `roles.rewriter` or `roles.observer` if set, and else by `role`.
    """
    if "search" not in turn.actions:
        raise UserError("the team teacher writes for the search harness; set harness=search")

    async def ask(name: str, prompt: str, text: str) -> list[str]:
        server = name if name in env.roles else role
        reply = await env.chat(conversation(prompt, text), role=server)
        lines = map(str.strip, reply.conclusion.splitlines())
        return list(filter(None, lines)) or [""]

    # It starts with the agent's instruction, which says what the task is and what form the answer takes.
    transcript = "\n\n".join(message["content"] for message in turn.messages)
    is_first = len(turn.messages) == 2
    if is_first:
        *thought, last_line = await ask("planner", PLANNER_PROMPT, transcript)
    else:
        *thought, last_line = await ask("observer", OBSERVER_PROMPT, transcript)
    think = f"<think>{defuse(' '.join(thought))}</think>" if thought else ""
    is_query, text = _decision(last_line)
    if not (is_first or is_query):
        return f"{think}<answer>{defuse(text)}</answer>"
    rewrites = await ask("rewriter", REWRITER_PROMPT, text)
    queries = dict.fromkeys([text, *map(unlisted, rewrites[:3])])
    lines = "\n".join(queries).strip()
    return f"{think}<search>{defuse(lines)}</search>"


def _decision(line: str) -> tuple[bool, str]:
    """Whether a line asks for a search, and its text: from "**Search query:** x" or "<answer>x</answer>"."""
    for action in parse_actions(line, tags=["search", "answer"]):
        if not action.error:
            return action.name == "search", action.text
    label, colon, rest = line.partition(":")
    for clause in reversed(label.lower().split(",")):  # as in "Given the search results, the answer is: x"
        kind = re.search(r"\b(answer|search|query)\b", clause)
        if colon and kind:
            return kind[1] != "answer", rest.strip('*" ')
    return False, line.strip('*" ')


def load_teacher(config: Config) -> Teacher | None:
    teachers: dict[str, Callable[..., Any]] = {
        "scripted": scripted,
        "steps": steps,
        "model": model,
        "team": team,
    }
    plug = config.demonstrations.teacher
    return load_plug(plug, "demonstrations.teacher", teachers, takes=4) if plug else None


@dataclass
class Demonstrations:
    """An SFT stage's batches. Its steps are cut into rounds: generate, filter, then train on all kept so far.

    The configured teacher writes the first round, and the model in training each later one.
    """

    runtime: Runtime
    draw: TaskDraw
    folder: Path  # the stage's
    scratch: Path  # for the finished parts of an unfinished round
    rounds: list[list[Episode]] = field(default_factory=list)

    def batch(self, step: int) -> list[Episode]:
        config = self.runtime.config
        rounds = config.demonstrations.rounds
        schedule: list[list[int]] = [[] for _ in range(rounds)]  # each round's steps
        for index in range(config.steps):
            schedule[index * rounds // config.steps].append(index + 1)
        for current, steps in enumerate(schedule):
            if current == len(self.rounds):
                self.rounds.append(self.load_round(current, steps))
            if step in steps:
                break
        pool = self.kept(current + 1)

        def order(epoch: int) -> list[Episode]:
            if epoch == 0 and current == 0:  # as the tasks were drawn, which keeps a curriculum
                return pool
            rng = random.Random(f"{config.seed} {current} {epoch}")
            return rng.sample(pool, len(pool))

        # If the pool holds more than one pass needs, batches are spread over it, so as to reach its end.
        covered = max(config.batch_size * len(steps), len(pool))
        first = steps.index(step) * covered // len(steps)
        return epoch_slice(order, len(pool), first, config.batch_size)

    def kept(self, rounds: int) -> list[Episode]:
        return list(chain(*self.rounds[:rounds]))

    def load_round(self, number: int, steps: list[int]) -> list[Episode]:
        """The round's good episodes: as an earlier start saved them, or made and saved now."""
        config = self.runtime.config
        settings = config.demonstrations
        path = self.folder / f"episodes/demonstrations-{number + 1}.jsonl"
        if not broadcast_from_main(path.exists):
            if number == 0 and settings.file:
                episodes = recorded(settings.file, self.runtime)
            else:
                episodes = self.play(number, steps)
            kept = good_episodes(episodes, settings.min_reward)
            problem = cannot_teach(episodes, kept, config) if number == 0 else None

            def save() -> None:
                print(f"round {number + 1}: kept {len(kept)} of {len(episodes)} demonstrations")
                if not problem:
                    write_episodes(path, kept)
                # After a problem too, so that the next start asks the teacher again.
                remove(self.scratch / "drafts")

            broadcast_from_main(save)
            if problem:
                raise UserError(problem)
        broadcast_from_main(lambda: self.check_unchanged(path))
        return read_episodes(path)

    def check_unchanged(self, path: Path) -> None:
        """Batches are places in the pool, so a round that was cut or remade would resume to other weights."""
        record = self.folder / f"{path.stem}.json"
        present = {"sha256": file_hash(path)}
        if not record.exists():
            write_json(record, present)
        elif read_json(record) != present:
            raise UserError(f"{path} is not as it was first written; restore it, or pass --from-stage")

    def play(self, number: int, steps: list[int]) -> list[Episode]:
        """The task source's draws for these steps. For more it is asked again; fewer are spread out."""
        config = self.runtime.config
        one_pass = len(steps) * config.batch_size
        count = config.demonstrations.tasks or one_pass
        tasks = []
        for step in steps:
            for attempt in range(math.ceil(count / one_pass)):
                tasks += self.draw(step, attempt)
        if len(tasks) > count:
            tasks = [tasks[place * len(tasks) // count] for place in range(count)]

        teacher = load_teacher(config) if number == 0 else None
        samples = config.demonstrations.samples
        episodes = []
        for start in range(0, len(tasks), PART):
            draft = self.scratch / f"drafts/{number}-{start}-of-{len(tasks)}.jsonl"
            part = tasks[start : start + PART]
            played = read_episodes(draft) if broadcast_from_main(draft.exists) else []
            if len(played) != len(part) * samples:
                key = (self.folder.name, "demonstrations", number, start)
                played = rollout(self.runtime, part, key, samples, teacher=teacher, label="demonstrations")
                broadcast_from_main(partial(write_episodes, draft, played))
            episodes += played
        return episodes


def recorded(file: str, runtime: Runtime) -> list[Episode]:
    """They are trained on the prompts that they were recorded with. `capo.labels` may change their routes."""
    rows = read_table(file)
    where, first = next(rows)
    if "calls" in first:
        episodes = read_episodes(file)
        runtime.policy.chat.check(episodes, file)
    else:
        episodes = [from_chat(row, place, runtime.policy) for place, row in chain([(where, first)], rows)]
    capo = runtime.config.capo
    if capo.mode == "off":
        return episodes
    routes = set(range(len(capo.routes)))
    for episode in episodes:
        for call in episode.trained_calls:
            if runtime.relabel:
                reply = ReplyText(runtime.policy.chat)
                for token in call.sampled_ids:
                    reply.push(token)
                call.routes = runtime.relabelled(reply, call.routes)
            if len(call.routes) != len(call.sampled_ids) or not routes.issuperset(call.routes):
                raise UserError(f"a token of {file} has no route in capo.routes; check those and capo.labels")
    return episodes


def from_chat(row: dict[str, Any], where: str, policy: LocalModel) -> Episode:
    """A conversation as OpenAI, TRL or ART writes it. Each assistant turn is a call."""
    try:
        messages = _chat_messages(row)
        tools = row.get("tools") or []
        tools = json.loads(tools) if isinstance(tools, str) else tools
        first_trained = len(_chat_messages({"messages": row["prompt"]})) if "completion" in row else 1
    except (KeyError, TypeError, ValueError, AttributeError):
        raise UserError(
            f"{where} is no conversation; give it `messages`, each with a role and content"
        ) from None

    episode = Episode(where, next((m["content"] for m in messages if m["role"] == "user"), ""), reward=1.0)
    if isinstance(row.get("reward"), int | float):  # ART's, which `min_reward` then filters by
        episode.reward = row["reward"]
    for index, message in enumerate(messages):
        if message["role"] != "assistant" or index < first_trained or message.get("weight") == 0:
            continue
        functions = [call["function"] for call in message.get("tool_calls") or []]
        tags = [tag for tag in re.findall(r"</(\w+)>", message["content"]) if tag != "tool_call"]
        text = message["content"] + "".join(tool_call(f["name"], **f["arguments"]) for f in functions)
        prompt = policy.chat.prompt_ids(messages[:index], tools, tags)
        reply = ReplyText(policy.chat, prompt)
        request = Request(prompt, reply, max_tokens=policy.context - len(prompt))
        request.dictate(text)
        if request.finish == "length":
            raise UserError(f"{where} is over {policy.context} tokens; raise budget.context, or remove it")
        called = [{"function": {"name": name}} for name in re.findall(r'"name": *"([^"]+)"', text)]
        actions = reply.actions(Turn("agent", [], called, tags, []))
        call = Call("agent", "agent", None, messages[:index], True, reply.text, request.finish)
        call.actions = [action.name for action in actions]
        call.prompt_ids, call.sampled_ids, call.pieces = prompt, reply.ids, reply.pieces()
        call.routes = label_routes(reply.spans, actions)
        episode.calls.append(call)
    return episode


def _chat_messages(row: dict[str, Any]) -> list[Message]:
    """With each content as one text, and each call's arguments as an object."""
    parts = (
        [row["prompt"], row["completion"]]
        if "completion" in row
        else [row.get("messages") or row["messages_and_choices"]]
    )
    messages = []
    for part, role in zip(parts, ("user", "assistant")):
        turns: list[Message] = [{"role": role, "content": part}] if isinstance(part, str) else part
        for given in turns:
            message = given.get("message", given)  # ART keeps a sampled turn as OpenAI's choice
            content = message.get("content") or ""
            if isinstance(content, list):
                content = "".join(piece["text"] for piece in content)
            for call in message.get("tool_calls") or []:
                if isinstance(call["function"]["arguments"], str):
                    call["function"]["arguments"] = json.loads(call["function"]["arguments"])
            role_name = "system" if message["role"] == "developer" else message["role"]
            messages.append(message | {"role": role_name, "content": content})
    return messages


def fault(episode: Episode, min_reward: float | None) -> str | None:
    """Why it is no demonstration; None if it is one."""
    if episode.status == "no_evidence":
        return "found no evidence for the answer"
    if episode.status != "ok":
        return f"ended as {episode.status}"
    if not episode.trained_calls:
        return "had no reply of the policy's"
    if min_reward is not None and any(MALFORMED in call.actions for call in episode.trained_calls):
        return "had a malformed action"  # SFT would teach that too
    if min_reward is not None and (episode.reward or 0.0) < min_reward:
        return f"had a reward below {min_reward:g}"
    return None


def good_episodes(episodes: list[Episode], min_reward: float | None) -> list[Episode]:
    kept = [episode for episode in episodes if not fault(episode, min_reward)]
    for episode in kept:
        for call in episode.calls:
            call.logprobs = []  # they go stale as SFT runs, and would pass for a sampler gap
    return kept


def cannot_teach(episodes: list[Episode], kept: list[Episode], config: Config) -> str | None:
    """Why the first round is of no use; None if it will do."""
    if not kept:
        reasons = Counter(fault(episode, config.demonstrations.min_reward) for episode in episodes)
        counts = ", ".join(f"{count} {reason}" for reason, count in reasons.most_common())
        return (
            f"none of the demonstrations was kept ({counts}); "
            "use a better teacher, raise demonstrations.samples or lower demonstrations.min_reward"
        )
    settings = config.demonstrations
    is_scripted = not settings.file and settings.teacher and settings.teacher.name == "scripted"
    is_outside = config.harness.name.endswith("outside.py:agent")
    if is_scripted and is_outside and not any(episode.searches for episode in kept):
        return (
            "the scripted teacher does not know how this agent searches, and would teach it to guess; "
            "set demonstrations.teacher to model, or to your own as in examples/agents_sdk_teacher.py"
        )
    return None
