"""Everything that a campaign writes and prints."""

from dataclasses import asdict
from pathlib import Path

from eval import overhead, summary, tables
from eval.headline import headline
from eval.results import Results
from eval.targets import Target, assess
from eval.trial import OURS

RESULTS = "results.json"


def save(results: Results, out: Path) -> None:
    figures = {
        "headline": {
            title: {method: asdict(rate) for method, rate in rates.items()}
            for title, rates in headline(results.trials).items()
        },
        "targets": list(map(asdict, _targets(results))),
        "groups": list(map(asdict, summary.groups(results.trials))),
        "held_out": list(map(asdict, summary.held_out(results.trials))),
    }
    results.save(out / RESULTS, figures)


def publish(results: Results, out: Path) -> int:
    """Writes all files, prints the targets, and returns the command's exit status."""
    from eval import report  # matplotlib is slow to import

    save(results, out)
    settings, targets = results.settings, _targets(results)
    report.write(results, targets, out)
    print(f"{settings['model']} on {settings['hardware']}: {len(results.trials):,} trials")
    for title, rates in headline(results.trials).items():
        print(f"  {title}: {rates[OURS]}")
    print("Targets")
    for target in (target for target in targets if target.is_held):
        print(f"  {target.status:14}  {target.text}: {target.measured}")
    if not settings["sdcguard"]:
        print("sdcguard: not installed")
    if results.overhead:
        print(overhead.describe(settings["model"], results.overhead))
    if results.pending:
        print(f"{results.pending:,} trials have not run. The same command resumes the campaign.")
    print(f"See {out / report.REPORT}")
    if results.trials and not settings["simulated"] and settings["weights"] != "tiny":
        _record(results, out)
    if any(target.status == "missed" for target in targets):
        return 1
    return 0 if results.trials or results.overhead else 2


def _targets(results: Results) -> list[Target]:
    return assess(results.trials, tiny=results.settings["weights"] == "tiny")


def _record(results: Results, out: Path) -> None:
    settings = results.settings
    commit = "+".join(dict.fromkeys(each["commit"] for each in results.invocations))
    labels = {"gpu": settings["hardware"], "commit": commit, "model": settings["model"]}
    weights = "random" if settings["weights"] == "random" else "pretrained"
    rows = [
        {
            **labels,
            **vars(group),
            "weights": weights,
            "plan": settings["plan"],
            "detected": group.found.count,
            "right_sm": group.right_sm.count,
            "healthy_sm_named": group.healthy_sm_named.count,
        }
        for group in summary.groups(results.trials)
    ]
    tables.DETECTION.merge(rows, out)
