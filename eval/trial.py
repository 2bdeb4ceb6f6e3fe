"""The record of one trial."""

from dataclasses import dataclass, field

from eval.plan import Key

OURS = "corechecker"
METHODS = {
    OURS: "corechecker",
    "sdcguard": "sdcguard",
    "sdcguard-precise": "sdcguard, precise",
    "sdcguard-fused": "sdcguard, fused",
    "watch": "NaN and loss watch",
    "threshold": "Threshold of 1e5",
}
RUNS = ("healthy", "faulty", "protected")
PATHS = ("general", "fused")

Losses = list[float | None]
"""None stands for a loss that is not finite, which JSON cannot hold."""


@dataclass(kw_only=True)
class Trial:
    """docs/evaluation.md describes every field. An experiment fills in those that it measures."""

    experiment: str
    fault: str
    number: int
    planted: list[int] = field(default_factory=list)
    named: list[int] = field(default_factory=list)
    convicted: list[int] = field(default_factory=list)
    changed: bool = False
    detected: dict[str, bool] = field(default_factory=dict)
    declined: list[str] = field(default_factory=list)
    repaired: int = 0
    exact: bool | None = None
    problem: str | None = None
    tile_rows: int = 0

    onset: float | None = None
    drawn: str | None = None
    paths: list[str] = field(default_factory=list)
    first_path: str | None = None
    strikes_passed: int | None = None

    gemms_changed: int = 0
    gemms_over_limit: int = 0
    gemms_over_rounding: int = 0

    precision: str | None = None
    depth: int | None = None
    suspected: bool | None = None
    suspected_by_rows: bool | None = None

    steps: int = 0
    steps_to_detection: int | None = None
    steps_to_naming: int | None = None
    steps_to_conviction: int | None = None
    first_check: str | None = None

    site: str | None = None
    stray_findings: int = 0

    watch_false_alarm: bool | None = None
    losses: dict[str, Losses] = field(default_factory=dict)
    held_out: dict[str, Losses] = field(default_factory=dict)
    courses: dict[str, str] = field(default_factory=dict)

    def end_step(self, elapsed: int) -> None:
        """Notes what a step's verdict first showed, ``elapsed`` steps into the fault."""
        self.steps += 1
        if self.found and self.steps_to_detection is None:
            self.steps_to_detection = elapsed
        if self.rightly_named and self.steps_to_naming is None:
            self.steps_to_naming = elapsed
        convicted = self.planted and set(self.planted) <= set(self.convicted)
        if convicted and self.steps_to_conviction is None:
            self.steps_to_conviction = elapsed

    @property
    def key(self) -> Key:
        return Key(self.experiment, self.fault, self.number)

    @property
    def found(self) -> bool:
        return self.detected[OURS]

    @property
    def wrongly_named(self) -> set[int]:
        return set(self.named) - set(self.planted)

    @property
    def rightly_named(self) -> bool:
        """Every planted SM was named, and no other."""
        return bool(self.planted) and set(self.named) == set(self.planted)
