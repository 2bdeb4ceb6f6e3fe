"""The harness's one error."""


class UsageError(Exception):
    """The command cannot run as it was given. It is shown without a traceback, with status 2."""
