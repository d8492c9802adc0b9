"""What nanocapo stores. Each format has a version of its own, so a change to one leaves the rest alone.

A new field with a default needs no new version. For any other change, give the format one more upgrade:
a function from a record of the last version to a record of the new one.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from support.errors import UserError

_Record = dict[str, Any]


@dataclass
class Format:
    upgrades: tuple[Callable[[_Record], _Record], ...] = ()  # from version 1 to 2, from 2 to 3, ...

    @property
    def version(self) -> int:
        return 1 + len(self.upgrades)

    def stamp(self, record: _Record) -> _Record:
        return {"version": self.version, **record}

    def upgrade(self, record: _Record, version: Any, where: object) -> _Record:
        """A stored record, as the present version would hold it."""
        if version not in range(1, self.version + 1):
            raise UserError(f"{where} has format version {version}, not {self.version}; upgrade nanocapo")
        for upgrade in self.upgrades[int(version) - 1 :]:
            record = upgrade(record)
        return record


CONFIG = Format()
METRICS = Format()
EPISODES = Format()
CHECKPOINT = Format()
ROUTING = Format()
TASK_CACHE = Format()
RAMP_TASKS = Format()
EVALUATION = Format()  # generation.json, predictions, scores and their summary
INDEX = Format()
LAUNCHES = Format()
SWEEP = Format()
PLAIN = Format()  # small notes, such as reused.json and a cached verdict, and a caller's own files
