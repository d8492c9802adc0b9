"""Sharing a list of episodes among the ranks, and running each rank's share on one event loop."""

import functools
from collections.abc import Awaitable, Callable
from typing import TypeVar

from tqdm import tqdm

from nanocapo import distributed
from nanocapo.batcher import Batcher, run_async
from nanocapo.endpoint import Endpoint

T = TypeVar("T")
Start = Callable[[int, Batcher, dict[str, Endpoint], int], Awaitable[T]]  # (place, batcher, endpoints, job)


def all_run(start: Start[T], count: int, at_once: int, label: str | None) -> list[T]:
    """A collective: await `start` for each place from 0 to `count`. Every rank gets all results, in order."""
    places = distributed.share(range(count))
    shown = label and distributed.is_main()
    progress = tqdm(total=len(places), desc=label, leave=False, disable=None if shown else True)
    batcher = Batcher()
    endpoints: dict[str, Endpoint] = {}  # by role, opened on first use

    async def run_one(job: int, place: int) -> T:
        result = await start(place, batcher, endpoints, job)
        progress.update()
        return result

    async def run_share() -> list[T]:
        jobs = [functools.partial(run_one, job, place) for job, place in enumerate(places)]
        try:
            return await batcher.run(jobs, at_once)
        finally:
            for endpoint in endpoints.values():
                await endpoint.close()

    with progress:
        own_results = run_async(run_share())
    results = []
    for part in distributed.all_gather(own_results):
        results += part
    return results
