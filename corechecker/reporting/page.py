"""The report as one HTML page, with no script and nothing to fetch."""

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

    def as_text(value: Any) -> Any:
        # A macro gives a subclass, which is HTML. The logs of earlier releases were not redacted.
        return printable(redacted(value)) if type(value) is str else value

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("corechecker", "reporting"),
        autoescape=True,
        finalize=as_text,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(number="{:,}".format, count=count, percent=percent, clock=clock)
    return environment.get_template("page.html.j2").render(
        summary=summary,
        for_vendor=for_vendor,
        accounts=accounts,
        messages=messages,
        pattern=policy.pattern,
        planted=PLANTED,
        version=__version__,
    )
