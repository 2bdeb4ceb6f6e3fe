"""What the harness's commands share."""

import argparse
import logging
import sys
from collections.abc import Callable, Sequence

import corechecker
from eval import provenance
from eval.errors import UsageError

INTERRUPTED = 130
DATA_HELP = "a text, JSON or JSON Lines file, or a hub data set as OWNER/NAME[:CONFIG]"


def at_least(lowest: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or int(text) < lowest:
            raise argparse.ArgumentTypeError(f"give an integer of {lowest} or more, not {text!r}")
        return int(text)

    return parse


def run(
    parser: argparse.ArgumentParser, arguments: Sequence[str], command: Callable[..., int]
) -> int:
    """Gives a command its options and their ``invocation``. One that cannot work says why."""
    options = parser.parse_args(arguments)
    options.invocation = provenance.invocation([*parser.prog.split(), *arguments])
    logger = logging.getLogger("corechecker")
    level = logger.level
    logger.setLevel(logging.ERROR)  # or each of a thousand checkers would introduce itself
    try:
        return command(options)
    except (UsageError, corechecker.CheckError) as error:
        print(error, file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return INTERRUPTED
    finally:
        logger.setLevel(level)
