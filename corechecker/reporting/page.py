"""The report as one HTML page, with no script and nothing to fetch."""

import importlib.resources
from typing import Any

from corechecker import policy
from corechecker.identity import __version__
from corechecker.reporting import accounts, messages
from corechecker.reporting.redaction import redacted
from corechecker.reporting.restarts import PLANTED, clock
from corechecker.reporting.summary import Summary
from corechecker.text import count, percent, printable


def render(summary: Summary, *, for_vendor: bool = False) -> str:
    """The vendor's has no part with a path in it, since those are among the job's arguments."""
    import jinja2
    import markupsafe

    def as_text(value: Any) -> Any:
        from_user = isinstance(value, str) and not isinstance(value, markupsafe.Markup)
        # The logs of earlier releases were not redacted.
        return printable(redacted(value)) if from_user else value

    environment = jinja2.Environment(
        autoescape=True,
        finalize=as_text,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(number="{:,}".format, count=count, percent=percent, clock=clock)
    files = importlib.resources.files(__package__)
    return environment.from_string((files / "page.html.j2").read_text("utf-8")).render(
        summary=summary,
        for_vendor=for_vendor,
        style=markupsafe.Markup((files / "page.css").read_text("utf-8")),
        accounts=accounts,
        messages=messages,
        pattern=policy.pattern,
        planted=PLANTED,
        version=__version__,
    )
