"""The two ways in which a step fails."""

from collections.abc import Iterable

from corechecker.record.findings import Finding


class CorruptionError(RuntimeError):
    """A step computed something wrong. ``findings`` holds that step's findings, from all ranks."""

    def __init__(self, message: str, findings: Iterable[Finding] = ()) -> None:
        super().__init__(message)
        self.findings = list(findings)


class CheckError(RuntimeError):
    """corechecker could not check. This says nothing about the hardware, either way."""


class NothingToCheckError(CheckError):
    """No rank ran an op that can be checked."""
