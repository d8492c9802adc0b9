"""A third specialist for the central agent.

python train.py --config smoke harness.specialists.verifier=examples/verifier.py:verifier
"""

from nanocapo.harness import conversation, show
from nanocapo.records import Env

PROMPT = "Say whether the passages support the claim: yes or no."


async def verifier(task: str, env: Env, k: int = 3) -> str:
    """Checks a claim against the library."""  # the central agent reads this
    passages = await env.search(task, k)
    reply = await env.chat(conversation(PROMPT, f"{show(passages, env)}\n\nClaim: {task}"), role="researcher")
    return reply.conclusion
