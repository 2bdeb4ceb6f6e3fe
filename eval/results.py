"""results.json: all that a campaign measured, and the place from which it resumes."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from corechecker.formats import Format, read_json
from eval.errors import UsageError
from eval.files import replace_file
from eval.trial import Trial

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

    def save(self, path: Path, summary: dict[str, Any]) -> None:
        """``summary`` is for people and their scripts. Nothing reads it back."""
        head = {**FORMAT.header, **vars(self), "summary": summary}
        del head["trials"]
        # A trial to a line, so that thousands of them can still be searched and compared.
        lines = ",\n".join(f"  {json.dumps(vars(t), allow_nan=False)}" for t in self.trials)
        opening = json.dumps(head, indent=1, allow_nan=False).removesuffix("\n}")
        replace_file(path, f'{opening},\n "trials": [\n{lines}\n ]\n}}\n')

    @classmethod
    def load(cls, path: Path) -> "Results":
        """Reads what ``save`` wrote, in this or any earlier release."""
        try:
            fields = FORMAT.check(read_json(path), "it")
        except (OSError, ValueError) as error:
            raise UsageError(f"{path} cannot be read: {str(error).rstrip('.')}.") from error
        fields.pop("summary", None)
        try:
            fields["trials"] = [Trial(**_with_declined(trial)) for trial in fields["trials"]]
            return cls(**fields)
        except (KeyError, TypeError) as error:
            raise UsageError(f"{path} is damaged: {error!r}.") from error

    @classmethod
    def resume(cls, path: Path, settings: dict[str, Any]) -> "Results":
        """The campaign that ``path`` holds, or a new one if there is no such file."""
        if not path.exists():
            return cls(settings=settings)
        try:
            results = cls.load(path)
        except UsageError as error:
            advice = "It was left as it is: move it away, or give another --out."
            raise UsageError(f"{error} {advice}") from error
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
