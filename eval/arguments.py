"""What the harness's two commands share."""

import argparse
import logging
import sys
from collections.abc import Callable

import corechecker
from eval.errors import UsageError


def at_least(lowest: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or int(text) < lowest:
            raise argparse.ArgumentTypeError(f"give an integer of {lowest} or more, not {text!r}")
        return int(text)

    return parse


def exit_status(command: Callable[[], int]) -> int:
    """Runs a command. One that could not do its work says why, and gives 2."""
    logger = logging.getLogger("corechecker")
    level = logger.level
    logger.setLevel(logging.ERROR)  # or each of a thousand checkers would introduce itself
    try:
        return command()
    except (UsageError, corechecker.CheckError) as error:
        print(error, file=sys.stderr)
        return 2
    finally:
        logger.setLevel(level)
