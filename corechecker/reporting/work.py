"""What one step added to a report's counts."""

from collections import Counter
from typing import NamedTuple

from corechecker.records.findings import Report


class Work(NamedTuple):
    gemms_checked: int
    tiles_replayed: int
    unchecked: Counter[str]


def work_between(before: Report | None, now: Report) -> Work:
    if before is None:
        return Work(now.gemms_checked, now.tiles_replayed, Counter(now.unchecked))
    return Work(
        now.gemms_checked - before.gemms_checked,
        now.tiles_replayed - before.tiles_replayed,
        Counter(now.unchecked) - Counter(before.unchecked),
    )
