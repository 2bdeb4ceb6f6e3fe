"""report.html, which needs no other file, no script and no network; and the files for a paper."""

import base64
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2
from matplotlib.figure import Figure

from eval import plots, report_tables, summary
from eval.fault_models import CATALOGUE
from eval.files import replace_file
from eval.op_faults import OP_FAULTS, RECURRING_STEPS
from eval.results import Results
from eval.sheet import Sheet
from eval.trial import METHODS

REPORT = "report.html"


@plots.styled
def write(results: Results, out: Path) -> None:
    trials, groups = results.trials, summary.groups(results.trials)

    def by_method(experiment: str) -> plots.Series:
        chosen = summary.among(groups, experiment)
        return {
            title: {g.fault: g.detected[method] for g in chosen if method in g.detected}
            for method, title in METHODS.items()
        }

    figures = {
        "detection-by-fault": plots.by_fault(by_method("onset")),
        "detection-by-size": plots.by_size(by_method("element")),
        "intervals": plots.intervals(groups),
        "sm-map": plots.sm_map(trials, range(results.settings["sm_ids"])),
        "losses": plots.losses(trials),
    }
    sheets = report_tables.sheets(results)
    has_overhead = bool(sheets["intervals"].rows and report_tables.overheads(results))
    context = {"results": results, "has_overhead": has_overhead, "recurring_steps": RECURRING_STEPS}
    write_page("report.html.j2", sheets, figures, results.origin, out, **context)


def write_page(
    template: str,
    sheets: Mapping[str, Sheet],
    figures: Mapping[str, Figure | None],
    origin: str,
    out: Path,
    **context: Any,
) -> None:
    """Writes the page, and each of its tables and figures as a file of its own.

    Each names its ``origin``. One that is empty is left out, and an earlier run's file goes.
    """
    filled = {name: sheet for name, sheet in sheets.items() if sheet.rows}
    drawn = {name: plots.signed(figure, origin) for name, figure in figures.items() if figure}
    pages = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    images = {name: base64.b64encode(plots.saved(x, "svg")).decode() for name, x in drawn.items()}
    context |= {"sheets": filled, "figures": images, "catalogue": CATALOGUE | OP_FAULTS}
    replace_file(out / REPORT, pages.get_template(template).render(origin=origin, **context))
    files: dict[str, str | bytes] = {}
    for name, sheet in filled.items():
        files[f"tables/{name}.csv"] = sheet.csv(origin)
        for number, tabular in enumerate(sheet.tex(origin), 1):
            files[f"tables/{name}{f'.{number}' * (number > 1)}.tex"] = tabular
    files |= {f"figures/{name}.pdf": plots.saved(figure, "pdf") for name, figure in drawn.items()}
    ours = rf"tables/({'|'.join(sheets)})(\.csv|(\.\d+)?\.tex)|figures/({'|'.join(figures)})\.pdf"
    for name in {str(path.relative_to(out)) for path in out.glob("*/*")} - files.keys():
        if re.fullmatch(ours, name):
            (out / name).unlink()
    for name, content in files.items():
        replace_file(out / name, content)
