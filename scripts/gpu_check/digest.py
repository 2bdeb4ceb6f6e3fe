"""The closing lines, for someone who sees only the end of the output."""

from collections.abc import Iterator
from typing import Any

from eval import overhead


def lines(record: dict[str, Any]) -> Iterator[str]:
    """``record`` is summary.json."""
    results = {name: each["result"] for name, each in record["checks"].items() if "result" in each}
    yield from _assumptions(results.get("assumptions", {}))
    if "tpc" in results:
        yield "smid // 2 is the TPC: {answer}. {reason}".format(**results["tpc"])
    headline, rest = (results.get(name, {}).get("models", {}) for name in ("headline", "overhead"))
    for name, measured in (rest | headline).items():
        other = rest.get(name, measured)
        both = {key: measured[key] | other[key] for key in ("modes", "skipped")}
        yield overhead.describe(name, measured | both)
    for name, reason in results.get("headline", {}).get("skipped", {}).items():
        yield f"{name}: {reason}"
    by_status: dict[str, list[str]] = {}
    for name, check in record["checks"].items():
        by_status.setdefault(check["status"], []).append(name)
    yield from (f"{status}: {', '.join(names)}" for status, names in by_status.items())
    yield record["note"] or f"Measured on {record['gpu']}."


def _assumptions(result: dict[str, Any]) -> Iterator[str]:
    if rows := result.get("kernel_times"):
        cublas = sum(row["cublas_us"] for row in rows)
        default, general = (
            sum(sum(row[path].values()) for row in rows) for path in ("default_us", "general_us")
        )
        yield (
            f"Checked linear layers run at {cublas / default:.2f} of cuBLAS's speed, and on the "
            f"general path at {cublas / general:.2f}."
        )
    if residuals := result.get("residuals"):
        for values in dict.fromkeys(row["values"] for row in residuals):
            shares = [row["worst_share"] for row in residuals if row["values"] == values]
            worst = "not finite" if None in shares else f"{max(shares):.3f} of the limit"
            yield f"The worst healthy residual with {values} values is {worst}."
    for row in result.get("reach", ()):
        yield (
            "In the {tiling} tiling, {audits} audits reached {owners} of {sms} SMs, with "
            "{witnesses} as witnesses.".format(**row)
        )
