"""The flags by which ``corechecker run`` tells someone."""

from typing import Annotated

import typer

from corechecker.supervisor.notices import WEBHOOK

_PANEL = "Telling someone"

# Not to be named on_finding: run takes its parameters that have protect's names for its options.
CommandOption = Annotated[
    str | None,
    typer.Option(
        "--on-finding",
        metavar="COMMAND",
        help="A shell command that gets each finding, restart and given-up job as JSON on its "
        "standard input.",
        rich_help_panel=_PANEL,
    ),
]
WebhookOption = Annotated[
    str | None,
    typer.Option(
        metavar="URL",
        envvar=WEBHOOK,
        help="Post the same there, in a form that Slack accepts. The variable keeps it from `ps`.",
        rich_help_panel=_PANEL,
    ),
]
PrometheusOption = Annotated[
    str | None,
    typer.Option(
        metavar="FOLDER",
        help="Write metrics for node_exporter's textfile collector.",
        rich_help_panel=_PANEL,
    ),
]
