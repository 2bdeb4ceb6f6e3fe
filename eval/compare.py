"""Sets the results of several campaigns side by side. It runs no trial.

DIR gets report.html, tables/ and figures/.
"""

import argparse
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from eval import plots, report, summary
from eval.arguments import exit_status
from eval.errors import UsageError
from eval.files import claimed
from eval.headline import headline
from eval.outputs import RESULTS
from eval.report_tables import beside
from eval.results import Results
from eval.sheet import Cell, Sheet
from eval.summary import Group, Rate
from eval.trial import METHODS

_ABOUT = ("Weights", "Obtained", "Tokens a step", "Trials", "Trials not run")


class _Campaign(NamedTuple):
    model: str
    origin: str
    about: Sequence[Cell]
    groups: list[Group]
    headline: dict[str, dict[str, Rate]]


def _read(path: Path) -> _Campaign:
    results = Results.load(path)
    settings, trials = results.settings, results.trials
    try:
        tokens = settings["batch"] * settings["tokens"]
        about = settings["weights"], results.obtained, tokens, len(trials), results.pending
        groups = summary.groups(trials)
        return _Campaign(settings["model"], results.origin, about, groups, headline(trials))
    except (KeyError, TypeError, ValueError) as error:
        raise UsageError(f"{path} is damaged: {error!r}.") from error


def compare(sources: Sequence[Path], out: Path) -> int:
    if (out / RESULTS).exists():
        raise UsageError(f"{out} holds a campaign, whose report would be lost. Give another --out.")
    read = {source: _read(source / RESULTS if source.is_dir() else source) for source in sources}
    models = Counter(each.model for each in read.values())
    campaigns = {
        each.model if models[each.model] == 1 else f"{each.model} ({source})": each
        for source, each in read.items()
    }

    def sides(experiment: str) -> dict[str, list[Group]]:
        return {name: summary.among(each.groups, experiment) for name, each in campaigns.items()}

    def detected(experiment: str) -> plots.Series:
        return {
            name: {group.fault: group.found for group in groups}
            for name, groups in sides(experiment).items()
        }

    headlines = [each.headline for each in campaigns.values()]
    measures = dict.fromkeys(
        (title, method) for each in headlines for title in each for method in each[title]
    )
    sheets = {
        "campaigns": Sheet(("Campaign", *_ABOUT), [(n, *c.about) for n, c in campaigns.items()]),
        "headline": Sheet(
            ("Measure", "Method", *campaigns),
            [
                (title, METHODS[method], *(each.get(title, {}).get(method) for each in headlines))
                for title, method in measures
            ],
        ),
        "onset": beside("Fault", sides("onset"), ("Detected", "Right SM")),
        "at-start": beside("Fault", sides("replay"), ("Detected", "Right SM")),
        "elements": beside("Error over RMS", sides("element"), ("Detected",)),
    }
    figures = {
        "detection-by-fault": plots.by_fault(detected("onset")),
        "detection-by-size": plots.by_size(detected("element")),
    }
    origin = " ".join(dict.fromkeys(each.origin for each in campaigns.values()))
    with claimed(out):
        report.write_page("comparison.html.j2", sheets, figures, origin, out)
    print(f"See {out / report.REPORT}")
    return 0


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m eval.compare", description=__doc__)
    add = parser.add_argument
    add("results", nargs="+", type=Path, help=f"a campaign's folder, or its {RESULTS}")
    add("--out", required=True, type=Path, metavar="DIR")
    options = parser.parse_args(arguments)
    return exit_status(lambda: compare(options.results, options.out))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
