"""report.html, which needs no other file, no script and no network; and the files for a paper."""

import base64
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
from matplotlib.figure import Figure

from eval import plots, report_tables, summary
from eval.fault_models import CATALOGUE
from eval.files import replace_file
from eval.op_faults import OP_EXPERIMENTS, OP_FAULTS
from eval.results import Results
from eval.sheet import Sheet
from eval.targets import Target
from eval.trial import METHODS

REPORT = "report.html"


def write(results: Results, targets: Sequence[Target], out: Path) -> None:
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
    sheets = report_tables.sheets(results, groups, targets)
    write_page(
        "report.html.j2",
        sheets,
        figures,
        results.origin,
        out,
        results=results,
        settings=results.settings,
        has_overhead=bool(sheets["intervals"].rows and report_tables.overheads(results)),
        op_experiments=OP_EXPERIMENTS,
    )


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
    page = pages.get_template(template).render(
        sheets=filled,
        figures={
            name: base64.b64encode(plots.saved(figure, "svg")).decode()
            for name, figure in drawn.items()
        },
        origin=origin,
        catalogue=CATALOGUE | OP_FAULTS,
        **context,
    )
    replace_file(out / REPORT, page)
    files: dict[str, str | bytes] = {}
    for name, sheet in filled.items():
        files[f"tables/{name}.csv"] = sheet.csv(origin)
        for number, tabular in enumerate(sheet.tex(origin), 1):
            files[f"tables/{name}{f'.{number}' * (number > 1)}.tex"] = tabular
    files |= {f"figures/{name}.pdf": plots.saved(figure, "pdf") for name, figure in drawn.items()}
    for folder, names, kind in (
        ("tables", sheets, "csv"),
        ("tables", sheets, "tex"),
        ("tables", sheets, "[0-9]*.tex"),
        ("figures", figures, "pdf"),
    ):
        for path in (path for name in names for path in (out / folder).glob(f"{name}.{kind}")):
            if f"{folder}/{path.name}" not in files:  # the others are replaced in one go
                path.unlink()
    for name, content in files.items():
        replace_file(out / name, content)
