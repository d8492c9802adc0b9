"""When a service is down, the episodes that survive are those that did not need it: not a fair sample.

So losses are counted among the episodes that used each service, as well as among all of them.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Sequence

from nanocapo.errors import ServiceError
from nanocapo.records import Episode

WINDOW = 64  # recent episodes that a rate is taken over, unless one rollout has more
FEWEST = 8  # episodes that can show an outage
PATIENCE = 3  # rollouts in a row that may lose too many


def _errors_by_service(episodes: Sequence[Episode]) -> dict[str, list[str]]:
    """An entry an episode, empty unless it was void. All episodes are listed under ""."""
    errors = defaultdict(list)
    for episode in episodes:
        for service in ["", *episode.services]:
            errors[service].append(episode.error)
    return errors


def _too_many(errors: Sequence[str], limit: float) -> bool:
    return sum(map(bool, errors)) > limit * len(errors)


def lost_too_many(episodes: Sequence[Episode], limit: float) -> bool:
    return any(_too_many(errors, limit) for errors in _errors_by_service(episodes).values())


class Outages:
    def __init__(self, limit: float) -> None:
        self.limit = limit
        self.recent: dict[str, deque[str]] = defaultdict(lambda: deque(maxlen=WINDOW))
        self.bad_rollouts = Counter[str]()
        self.retried: set[str] = set()  # tasks that were lost before: they may fail with every service up

    def check(self, episodes: Sequence[Episode]) -> None:
        """Stop the run if a service seems to be down."""
        first_tries = [episode for episode in episodes if episode.task_id not in self.retried]
        for service, errors in _errors_by_service(first_tries).items():
            self.recent[service].extend(errors)
            if not _too_many(errors, self.limit):
                self.bad_rollouts[service] = 0
                continue
            self.bad_rollouts[service] += 1
            recent = max(list(self.recent[service]), errors, key=len)
            down = len(recent) >= FEWEST and _too_many(recent, self.limit)
            if down or self.bad_rollouts[service] >= PATIENCE:
                counted = recent if down else errors
                lost = [error for error in counted if error]
                among = f"episodes that used the {service}" if service else "episodes"
                raise ServiceError(
                    f"{len(lost)} of the last {len(counted)} {among} were lost ({lost[-1]}); "
                    "fix that, then resume"
                )
