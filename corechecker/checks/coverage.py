"""How much of a step each check covers."""

from collections import Counter, defaultdict

CHECKS = ("checksum", "twin", "recompute", "unchecked")
"""A site counts for the first of these that applies."""

Sites = defaultdict[tuple[str, str, int | None], int]
"""How many a step has had, by their check, their op, and their FLOPs if those are known."""


class Coverage:
    def __init__(self) -> None:
        self._flops: Counter[str] = Counter()
        self._sites: Counter[str] = Counter()
        self._left: Counter[str] = Counter()
        self.unknown_flops: set[str] = set()

    def add(self, step: Sites, *, saw_all: bool) -> None:
        """``saw_all`` says whether the step saw all ops, and not only the matrix ops."""
        for (check, op, flops), sites in step.items():
            self._flops[check] += (flops or 0) * sites
            if flops is None:
                self.unknown_flops.add(op)
            if saw_all and sites:
                self._sites[check] += sites
                if check == "unchecked":
                    self._left[op] += sites

    def shares(self) -> dict[str, dict[str, float]]:
        flops, sites = self._flops.total(), self._sites.total()
        return {
            "flops": {check: self._flops[check] / flops for check in CHECKS if flops},
            "sites": {check: self._sites[check] / sites for check in CHECKS if sites},
            "left": {op: calls / sites for op, calls in self._left.most_common()},
        }
