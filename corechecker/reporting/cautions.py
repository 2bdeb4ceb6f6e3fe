"""Warns, once each, of the ways in which a step with no finding may not be clean."""

from corechecker.options import Options
from corechecker.records.findings import Report, checked_share
from corechecker.reporting import messages
from corechecker.runtime.result import StepResult


class Cautions:
    """A listener. Only a rank that has the cause itself speaks."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._told_non_finite = self._told_partly = False
        self._told_hooks: set[str] = set()

    def step_ended(self, result: StepResult) -> None:
        for check in sorted(result.failed_hooks.keys() - self._told_hooks):
            self._told_hooks.add(check)
            messages.warn(
                f"corechecker cannot check {check}: its hook {result.failed_hooks[check]}. "
                "The report lists that as unchecked. `corechecker selftest` tries every hook; "
                "if it fails there too, upgrade corechecker or go back to an earlier release of "
                "that library."
            )
        if result.unseen_attention:
            messages.warn(
                f"The model is set up for {result.unseen_attention!r}, but corechecker saw no "
                f"fused attention in {messages.subject(result)}. So it may have no check, and its "
                'FLOPs are missing from the coverage. attn_implementation="sdpa" is seen.'
            )
        if not result.checked or result.inference:
            return
        if result.first_non_finite and not self._told_non_finite:
            self._told_non_finite = True
            twins = ", with a twin for every op" if self._options.twins else ""
            messages.warn(
                f"Step {result.step} met non-finite values (NaN or infinity), first in "
                f"{messages.non_finite_place(result)}. No check can judge those, so the step does "
                "not count as clean, and no SM is blamed. Bad data, divergence or a fault in an "
                f"op with no check can make them. The next step is checked{twins}. If the "
                "weights are not finite now, resume from an earlier checkpoint."
            )
        if result.partly_checked and not self._told_partly:
            share = checked_share(result.coverage)
            if share < self._options.least_share and result.report is not None:
                self._told_partly = True
                messages.warn(
                    f"Step {result.step} was only partly checked: {messages.percent(share)} of its "
                    "matrix FLOPs had a check. Not checked: "
                    f"{messages.some(sorted(result.report().unchecked))}. twins=1.0 runs twice "
                    "all that can be. Pass min_coverage to accept a lower share, or to make this "
                    "an error."
                )

    def closed(self, report: Report) -> None:
        """The closing line has the totals."""
