"""Keeps the user's own text, in which any word may be a key, out of the files for the vendor."""

import re

UNKNOWN = "YOUR_COMMAND"

_COMMAND = re.compile(
    rf"^(?:cd .*? && )?(corechecker run .*? --) (?!{UNKNOWN}  # on each node).*", re.DOTALL
)
_EXCEPTION = re.compile(
    r"""((?:the step raised|could not be concluded:|did not answer:) \w*|\b[A-Z]\w*(?=\(['"])).*""",
    re.DOTALL,
)
"""After the words that bring one in, or wherever its repr stands."""


def redacted(text: str) -> str:
    """A restart line without the job's command, and an exception without its message."""
    return _EXCEPTION.sub(r"\1", _COMMAND.sub(rf"\1 {UNKNOWN}", text))
