"""results.json: all that a campaign measured, and the place from which it resumes."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from corechecker.formats import Format, read_json
from eval import summary
from eval.errors import UsageError, explained
from eval.files import replace_file
from eval.targets import Target, assess, headline
from eval.trial import Trial

RESULTS = "results.json"
FORMAT = Format("corechecker-evaluation", 4, otherwise="not an evaluation's results")


@dataclass(kw_only=True)
class Results:
    settings: dict[str, Any]
    """All that shapes a trial. Trials made under other settings are never mixed in."""

    invocations: list[dict[str, Any]] = field(default_factory=list)
    pending: int = 0
    overhead: dict[str, Any] | None = None
    trials: list[Trial] = field(default_factory=list)

    @property
    def obtained(self) -> str:
        if self.settings.get("emulated"):
            return "emulated"
        hardware = self.settings["hardware"]
        return "simulated" if self.settings["simulated"] else f"measured on {hardware}"

    @property
    def origin(self) -> str:
        """What each table and figure says of itself."""
        weights = {"tiny": "a tiny copy of ", "random": "random weights for "}
        model = weights.get(self.settings["weights"], "") + self.settings["model"]
        paired = ", or simulated where it says so" * (self.obtained == "emulated")
        return f"{self.obtained[0].upper()}{self.obtained[1:]}{paired}: {model}."

    @property
    def targets(self) -> list[Target]:
        return assess(self.trials, tiny=self.settings["weights"] == "tiny")

    def save(self, out: Path) -> None:
        head = {**FORMAT.header, **vars(self)}
        del head["trials"]
        head["summary"] = {  # for people and their scripts: nothing reads it back
            "headline": headline(self.trials),
            "targets": self.targets,
            "groups": summary.groups(self.trials),
            "held_out": summary.held_out(self.trials),
        }
        # A trial to a line, so that thousands of them can still be searched and compared.
        lines = ",\n".join(f"  {json.dumps(vars(t), allow_nan=False)}" for t in self.trials)
        opening = json.dumps(head, indent=1, allow_nan=False, default=vars).removesuffix("\n}")
        replace_file(out / RESULTS, f'{opening},\n "trials": [\n{lines}\n ]\n}}\n')

    @classmethod
    def load(cls, path: Path, advice: str = "") -> "Results":
        """Reads what ``save`` wrote, in this or any earlier release."""
        with explained(f"{path} cannot be read", advice):
            fields = FORMAT.check(read_json(path), "it")
        fields.pop("summary", None)
        with explained(f"{path} is damaged", advice):
            fields["trials"] = [Trial(**_with_declined(trial)) for trial in fields["trials"]]
            return cls(**fields)

    @classmethod
    def resume(cls, out: Path, settings: dict[str, Any]) -> "Results":
        """The campaign that the folder holds, or else a new one."""
        if not (path := out / RESULTS).exists():
            return cls(settings=settings)
        results = cls.load(path, "It was left as it is: move it away, or give another --out.")
        for name, value in settings.items():
            if (before := results.settings.get(name)) != value:
                raise UsageError(
                    f"{path} holds another campaign: its {name} is {before!r}, not {value!r}. "
                    "Repeat its command to resume it, or give another --out."
                )
        return results


def _with_declined(trial: dict[str, Any]) -> dict[str, Any]:
    """Before version 4, the fp32 products that sdcguard declines were stored as its misses."""
    declined = trial["fault"] == "fp32-only" and trial.get("changed")
    return {
        "declined": ["sdcguard"] if declined and "sdcguard" in trial["detected"] else []
    } | trial
