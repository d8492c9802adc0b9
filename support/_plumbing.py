"""Small needs that several modules share."""

import asyncio
import functools
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")


def run_async(work: Coroutine[Any, Any, T]) -> T:
    """`asyncio.run`, which also works where a loop is running already, as in Jupyter."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        return _run_in_thread(work)
    return asyncio.run(work)


def _run_in_thread(work: Coroutine[Any, Any, T]) -> T:
    loop = asyncio.new_event_loop()
    task = loop.create_task(work)

    async def wait() -> T:
        return await task

    def run() -> T:
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            return runner.run(wait())

    with ThreadPoolExecutor(1) as pool:
        try:
            return pool.submit(run).result()
        except KeyboardInterrupt:  # it reaches only this thread
            loop.call_soon_threadsafe(task.cancel)
            raise


def well_formed(text: str) -> str:
    """With U+FFFD for each half of a surrogate pair. JSON allows one, but UTF-8 and tokenizers do not."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def deal(order: Callable[[int], Sequence[T]], length: int, first: int, count: int) -> list[T]:
    """`count` items from place `first` of the endless series order(0), order(1), ..., each `length` long."""
    order = functools.cache(order)
    items = []
    for place in range(first, first + count):
        epoch, index = divmod(place, length)
        items.append(order(epoch)[index])
    return items
