"""Run many episodes at once, and batch what they ask of the retriever and the models.

A batch is served when every live episode waits for one, in (episode, call) order. So the batches, and with
them the arithmetic, are the same on every run, unless it has an endpoint: no batch waits for one of those.
"""

import asyncio
import contextlib
import math
from collections import defaultdict
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

from nanocapo.errors import ServiceError

T = TypeVar("T")
Service = Callable[[list[Any]], Any]  # takes a batch of requests and fills in each one's result
PATIENCE = 1.0  # seconds that a batch waits for an episode busy with something that we cannot see
QUIET_TURNS = 24  # of the event loop, for a result to climb through nested gathers to its next request


@dataclass
class _Waiting:
    order: tuple[int, int, int]  # priority, job, call
    service: Service
    request: Any
    served: asyncio.Future[None]


class BatchCache:
    """Makes a service of a function from a list of requests to a list of their results."""

    def __init__(self, function: Callable[[list[Any]], list[Any]]) -> None:
        self.function = function
        self.results: dict[Any, Any] = {}

    def fill(self, requests: list[Any]) -> None:
        if new := [request for request in dict.fromkeys(requests) if request not in self.results]:
            self.results.update(zip(new, self.function(new), strict=True))


class Batcher:
    def __init__(self, stall: float = math.inf) -> None:
        self.stall = stall  # seconds that a job may keep us waiting; then its timeout is made to expire
        self.timeouts: dict[int, asyncio.Timeout] = {}  # by job
        self._idle = defaultdict[int, float](float)  # by job: seconds since it last asked for anything
        self._waiting: list[_Waiting] = []
        self._remote: list[int] = []  # the job of each request in flight to an endpoint
        self._changed = asyncio.Event()

    async def submit(self, service: Service, request: Any, priority: int, job: int, call: int = 0) -> None:
        """Return once `service` has handled `request`. Low priorities go first."""
        served = asyncio.get_running_loop().create_future()
        self._waiting.append(_Waiting((priority, job, call), service, request, served))
        self._idle[job] = 0
        self._changed.set()
        await served

    @contextlib.contextmanager
    def remote(self, job: int) -> Iterator[None]:
        """Meanwhile the job waits for an endpoint: no batch waits for it, and it has not stalled."""
        self._remote.append(job)
        self._changed.set()
        try:
            yield
        finally:
            self._remote.remove(job)
            self._idle[job] = 0
            self._changed.set()

    async def run(self, jobs: Sequence[Callable[[], Awaitable[T]]], at_once: int) -> list[T]:
        started: list[asyncio.Future[T]] = []
        live: set[int] = set()
        while live or len(started) < len(jobs):
            while len(live) < at_once and len(started) < len(jobs):
                live.add(len(started))
                started.append(asyncio.ensure_future(jobs[len(started)]()))
                started[-1].add_done_callback(self._ended)
            await self._settle()

            ended = {job for job in live if started[job].done()}
            for job in sorted(ended):
                started[job].result()  # a bug in one episode stops the run now, not at its end
            live -= ended
            for waiting in self._waiting:
                if waiting.order[1] not in live:  # a parallel branch that outlived its episode
                    waiting.served.cancel()
            self._waiting = [waiting for waiting in self._waiting if not waiting.served.done()]
            if not ended and await self._ready(live):
                self._serve()
        return [job.result() for job in started]

    def _ended(self, job: asyncio.Future[Any]) -> None:
        if not job.cancelled():
            job.exception()  # `run` raises the first; unread, asyncio would print each of the others
        self._changed.set()

    async def _settle(self) -> None:
        """Let every coroutine run until it blocks."""
        self._changed.set()
        while self._changed.is_set():
            self._changed.clear()
            for _ in range(QUIET_TURNS):
                await asyncio.sleep(0)

    async def _ready(self, live: set[int]) -> bool:
        """Whether to serve a batch now: every live job waits for one, or the others have had their time."""
        elsewhere = live - {waiting.order[1] for waiting in self._waiting} - set(self._remote)
        if self._waiting and not elsewhere:
            return True
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._changed.wait(), PATIENCE)
            return False
        for job in elsewhere:  # time spent on batches does not count
            self._idle[job] += PATIENCE
            if self._idle[job] >= self.stall and job in self.timeouts:
                self.timeouts.pop(job).reschedule(0)
        return bool(self._waiting)

    def _serve(self) -> None:
        self._waiting.sort(key=lambda waiting: waiting.order)
        service = self._waiting[0].service
        batch = [w for w in self._waiting if w.service == service and not w.served.done()]
        try:
            if batch:
                service([waiting.request for waiting in batch])
        except ServiceError as error:
            for waiting in batch:
                waiting.served.set_exception(error)
        else:
            for waiting in batch:
                waiting.served.set_result(None)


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
