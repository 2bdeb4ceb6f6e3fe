"""Sets the results of several campaigns side by side. It runs no trial.

DIR gets report.html, tables/ and figures/.
"""

import argparse
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from eval import plots, report, summary
from eval.arguments import run
from eval.errors import UsageError, explained
from eval.files import claimed
from eval.report_tables import beside
from eval.results import RESULTS, Results
from eval.sheet import Sheet
from eval.summary import Group
from eval.targets import headline
from eval.trial import METHODS

_ABOUT = ("Weights", "Obtained", "Tokens a step", "Trials", "Trials not run")


class _Campaign:
    def __init__(self, source: Path) -> None:
        results = Results.load(path := source / RESULTS if source.is_dir() else source)
        settings, trials = results.settings, results.trials
        with explained(f"{path} is damaged"):
            self.model, self.origin = settings["model"], results.origin
            sizes = settings["batch"] * settings["tokens"], len(trials), results.pending
            self.about = settings["weights"], results.obtained, *sizes
            self.groups, self.headline = summary.groups(trials), headline(trials)


@plots.styled
def compare(sources: Sequence[Path], out: Path) -> int:
    if (out / RESULTS).exists():
        raise UsageError(f"{out} holds a campaign, whose report would be lost. Give another --out.")
    read = {source: _Campaign(source) for source in sources}
    models = Counter(each.model for each in read.values())
    campaigns = {
        each.model if models[each.model] == 1 else f"{each.model} ({source})": each
        for source, each in read.items()
    }

    def sides(experiment: str) -> dict[str, list[Group]]:
        return {name: summary.among(each.groups, experiment) for name, each in campaigns.items()}

    def detected(experiment: str) -> plots.Series:
        return {name: {g.fault: g.found for g in each} for name, each in sides(experiment).items()}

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
    return run(parser, arguments, lambda options: compare(options.results, options.out))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
