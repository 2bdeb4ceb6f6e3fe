"""Everything that a campaign writes and prints."""

from pathlib import Path

from eval import overhead, summary, tables
from eval.results import Results
from eval.targets import headline
from eval.trial import OURS


def publish(results: Results, out: Path) -> int:
    """Writes all files, prints the targets, and returns the command's exit status."""
    from eval import report  # matplotlib is slow to import

    results.save(out)
    report.write(results, out)
    settings, targets = results.settings, results.targets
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


def _record(results: Results, out: Path) -> None:
    settings = results.settings
    commit = "+".join(dict.fromkeys(each["commit"] for each in results.invocations))
    weights = "random" if settings["weights"] == "random" else "pretrained"
    campaign = settings["hardware"], commit, settings["model"], weights, settings["plan"]
    rows = []
    for g in summary.groups(results.trials):
        counts = g.found.count, g.right_sm.count, g.healthy_sm_named.count, g.tiles_repaired
        rows.append((*campaign, g.experiment, g.fault, g.trials, g.changed, *counts))
    tables.DETECTION.merge(rows, out)
