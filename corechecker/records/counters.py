"""A report as the few numbers that go into a trainer's logs."""

from corechecker.records.findings import Report


def counters(report: Report) -> dict[str, float]:
    """Totals since the checker opened. Every key is always there, so that a chart starts at 0."""
    numbers = {
        "steps_checked": report.steps_checked,
        "gemms_checked": report.gemms_checked,
        "tiles_replayed": report.tiles_replayed,
        "unchecked_ops": sum(report.unchecked.values()),
        "findings": report.findings_total,
        "repaired": sum(counts.get("repaired", 0) for counts in report.totals.values()),
        "faulty_sms": sum(map(len, report.faulty_sms.values())),
    }
    return {f"corechecker/{name}": number for name, number in numbers.items()}
