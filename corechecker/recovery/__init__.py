"""Checkpoints that know how far they can be trusted, and resume on another number of GPUs."""

from corechecker.recovery.checkpoints import Checkpoints
from corechecker.recovery.errors import ResumeError, SaveError
from corechecker.recovery.start import Start

__all__ = ["Checkpoints", "ResumeError", "SaveError", "Start"]
