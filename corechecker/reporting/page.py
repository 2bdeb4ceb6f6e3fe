"""The report as one HTML page, with no script and nothing to fetch."""

import importlib.resources
from typing import Any

from corechecker.identity import __version__
from corechecker.reporting import messages
from corechecker.reporting.redaction import redacted
from corechecker.reporting.summary import Summary
from corechecker.text import count, printable

MOST_GPUS = 64
MOST_RUNS = 32
MOST_LAYERS = 10
MOST_NOTES = 100


def render(summary: Summary) -> str:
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
    environment.filters.update(
        number="{:,}".format, count=count, percent=messages.percent, error=_error
    )
    files = importlib.resources.files(__package__)
    return environment.from_string((files / "page.html.j2").read_text("utf-8")).render(
        summary=summary,
        style=markupsafe.Markup((files / "page.css").read_text("utf-8")),
        messages=messages,
        version=__version__,
        most={"gpus": MOST_GPUS, "runs": MOST_RUNS, "layers": MOST_LAYERS, "notes": MOST_NOTES},
    )


def _error(size: float | str | None) -> str:
    return f"{size:.2g}" if isinstance(size, float) else "" if size is None else str(size)
