"""Catches silent data corruption in training, names the faulty SM, and repairs the result."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from corechecker.checker import Checker, protect
    from corechecker.errors import CheckError, CorruptionError
    from corechecker.identity import __version__ as __version__
    from corechecker.record.findings import Finding, Report

__all__ = ["CheckError", "Checker", "CorruptionError", "Finding", "Report", "protect"]

# Loaded on first use: `corechecker run` starts its job in less time than torch takes to import.
_MODULES = {
    "Checker": "checker",
    "protect": "checker",
    "CheckError": "errors",
    "CorruptionError": "errors",
    "__version__": "identity",
    "Finding": "record.findings",
    "Report": "record.findings",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_MODULES})
