"""report.html: one page that needs no other file, no script and no network."""

import base64
from collections.abc import Sequence
from pathlib import Path

import jinja2

from eval import plots, summary
from eval.fault_models import CATALOGUE, CONTROLS
from eval.op_faults import OP_EXPERIMENTS, OP_FAULTS
from eval.results import Results
from eval.targets import Target
from eval.trial import METHODS


def render(results: Results, targets: Sequence[Target]) -> str:
    trials, groups = results.trials, summary.groups(results.trials)
    figures = {
        "sizes": plots.detection_by_size(groups),
        "steps": plots.steps_to_detection(trials),
        "sms": plots.sm_map(trials, range(results.settings["sm_ids"])),
        "losses": plots.losses(trials),
    }
    pages = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return pages.get_template("report.html.j2").render(
        results=results,
        settings=results.settings,
        targets=targets,
        groups=groups,
        held_out=summary.held_out(trials),
        missed=[g for g in groups if g.fault in CATALOGUE and _has_misses(g)],
        figures={
            name: base64.b64encode(plots.svg(figure)).decode()
            for name, figure in figures.items()
            if figure is not None
        },
        methods=METHODS,
        catalogue=CATALOGUE | OP_FAULTS,
        op_experiments=OP_EXPERIMENTS,
        controls=CONTROLS,
    )


def _has_misses(group: summary.Group) -> bool:
    return group.right_sm.count < group.right_sm.of or group.exact.count < group.exact.of
