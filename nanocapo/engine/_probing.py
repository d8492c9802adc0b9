"""Which successful episodes CAPO's probe reads, when several roles are trained."""

from collections.abc import Sequence

from nanocapo.errors import warn
from nanocapo.records import Episode


def with_every_role(good: Sequence[Episode], played: Sequence[Episode], count: int) -> list[Episode]:
    """The first `count` of the good episodes, and one more for each trained role that those would miss."""
    chosen = list(good[:count])
    covered = _trained_roles(chosen)
    for episode in good[count:]:
        if missed := _trained_roles([episode]) - covered:
            chosen.append(episode)
            covered |= missed
    for role in sorted(_trained_roles(played) - covered):
        warn(f"CAPO's probe has no successful episode with the role {role}; raise capo.probe_rollouts")
    return chosen


def _trained_roles(episodes: Sequence[Episode]) -> set[str]:
    return {call.role for episode in episodes for call in episode.trained_calls}
