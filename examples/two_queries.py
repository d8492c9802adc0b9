"""A harness and its reward: the agent writes one more query, reads both results, and pays for long answers.

python train.py --config examples/two_queries.yaml
"""

from nanocapo.harness import conversation, read, show
from nanocapo.records import Env, Episode, Task
from nanocapo.rewards import token_f1

PROMPT = "Write one search query for what the passage leaves open, as <search>query</search>."


async def harness(question: str, env: Env, k: int = 1) -> str:
    passages = await env.search(question, k)
    messages = conversation(PROMPT, f"{show(passages, env)}\n\nQuestion: {question}")
    reply = await env.chat(messages, actions=["search"], stop=["</search>"])
    queries = [action.text for action in reply.actions if not action.error]
    reply.process_reward = float(bool(queries))  # credited to this call's tokens alone
    if queries:
        passages += await env.search(queries[0], k)
    return await read(question, passages, env, role="agent")


async def reward(task: Task, episode: Episode, env: Env, word_cost: float = 0.01) -> dict[str, float]:
    f1 = token_f1(episode.answer, task.answers)
    cost = word_cost * len(episode.answer.split())
    return {"f1": f1, "cost": cost, "total": f1 - cost}
