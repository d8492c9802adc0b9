"""One policy for asking a service again: growing pauses, and Retry-After up to a limit."""

import random
from typing import Any

import tenacity
import urllib3

LONGEST_PAUSE = 30.0  # seconds


class AttemptFailed(Exception):
    """`status` is the HTTP status, if the server sent an error."""

    def __init__(self, reason: str, status: int | None = None, retry_after: str = "") -> None:
        super().__init__(reason)
        self.status = status
        self.transient = status is None or status in (408, 429) or status >= 500
        try:  # seconds, or a date
            self.pause = urllib3.Retry().parse_retry_after(retry_after)
        except urllib3.exceptions.InvalidHeader:
            self.pause = 0.0


def retry_policy(retries: int, first_pause: float) -> dict[str, Any]:
    """Arguments for tenacity's `Retrying` or `AsyncRetrying`."""
    backoff = tenacity.wait_exponential(first_pause)

    def pause(state: Any) -> float:
        jitter = random.SystemRandom().uniform(0.5, 1)  # leaves the seeded generator alone
        asked_for = state.outcome.exception().pause
        return min(max(backoff(state) * jitter, asked_for), LONGEST_PAUSE)

    return {
        "retry": tenacity.retry_if_exception(
            lambda error: isinstance(error, AttemptFailed) and error.transient
        ),
        "stop": tenacity.stop_after_attempt(retries + 1),
        "wait": pause,
        "reraise": True,
    }
