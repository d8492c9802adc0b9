"""A tool, the questions that need it, and demonstrations of its use.

python train.py --config examples/calculator.yaml
"""

import random
from collections.abc import Iterable, Iterator

from nanocapo.actions import tool_call
from nanocapo.records import Env, Episode, Passage, Task, Turn


def multiply(a: int, b: int) -> int:
    """Multiply two whole numbers."""
    return a * b


def questions(corpus: Iterable[Passage], count: int = 400) -> Iterator[dict[str, object]]:
    for number in random.Random(0).sample(range(900 * 900), count):
        a, b = (100 + part for part in divmod(number, 900))
        yield {"question": f"What is {a} times {b}?", "answer": a * b, "factors": [a, b]}


async def teacher(task: Task, episode: Episode, turn: Turn, env: Env) -> str:
    if len(turn.messages) == 2:  # the system prompt and the question: nothing is worked out yet
        a, b = task.extra["factors"]
        return tool_call("multiply", a=a, b=b)
    return f"<answer>{task.answers[0]}</answer>"
