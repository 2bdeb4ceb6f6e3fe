"""The record as a whole, as ``corechecker report`` gives it: the verdict, and what to do."""

import os
from collections.abc import Iterable, Iterator

from corechecker import policy
from corechecker.formats import SUMMARY
from corechecker.identity import is_simulated
from corechecker.record import jobs, reader
from corechecker.reporting import accounts, messages, restarts
from corechecker.reporting.messages import CLEAN, CORRUPTION, COULD_NOT_CHECK, VERDICTS
from corechecker.reporting.outcome import JobOutcome
from corechecker.text import count, some


def summarise(
    paths: Iterable[str | os.PathLike[str]], min_coverage: float | None = None
) -> "Summary":
    return Summary(reader.read(paths, min_coverage=min_coverage, whole_list=False))


class Summary:
    def __init__(self, record: reader.Record) -> None:
        self.runs = sorted(record.runs.values(), key=lambda run: run.started or "", reverse=True)
        self.runs.sort(key=lambda run: VERDICTS.index(accounts.verdict(run)))
        self.gpus = sorted(
            record.gpus.values(),
            key=lambda g: (
                not g.convicted,
                not policy.blame(g),
                -g.findings,
                g.host or "",
                sorted(g.ranks),
            ),
        )
        self.suspects = [gpu for gpu in self.gpus if gpu.findings or policy.blame(gpu)]
        """They come first in ``gpus``."""

        self._stops = {folder: jobs.stops(entries) for folder, entries in record.journals.items()}
        self.stories = list(filter(None, map(restarts.whole_story, record.journals.values())))
        unlogged = [f"{path} holds no event log or report." for path in record.unlogged]
        self.evidence, self.has_planted_faults = record.evidence, record.has_planted_faults
        self.notes = [*self.remarks(), *record.notes, *unlogged]
        self.findings = sum(run.findings for run in self.runs)
        self.faulty_sms = {gpu.device: sorted(gpu.convicted) for gpu in self.gpus if gpu.convicted}
        self._simulated = [run.simulated for run in self.runs] or [
            is_simulated(gpu.device) for gpu in self.gpus
        ]
        self.simulated = any(self._simulated)
        self.verdict, self.headline = self._judge(record)
        self.outcome = JobOutcome(record, self.suspects, self.verdict)

    def _judge(self, record: reader.Record) -> tuple[str, str]:
        """The verdict, and its grounds in a sentence or two."""
        runs, is_damaged = self.runs, bool(record.damage or record.unlogged)
        steps = sum(run.steps for run in runs)
        checked = f"{sum(run.steps_checked for run in runs):,} of {count(steps, 'step')}"
        if record.has_finding:
            failed = [gpu.device for gpu in self.gpus if gpu.failed_scan]
            found = f"{some(failed)} failed a scan." if failed else "No log has the findings."
            if self.findings:
                found = f"{count(self.findings, 'finding')}, with {checked} checked."
            return CORRUPTION, f"{messages.convictions(self.faulty_sms)} {found}"
        if not runs:
            return self._judge_scans(is_damaged)
        reasons = []
        if idle := sum(not (run.steps_checked or run.inferences_checked) for run in runs):
            where = f" in {idle} of {len(runs)} runs" if idle < len(runs) else ""
            reasons.append(f"Nothing was checked{where}.")
        if unchecked := sum(run.steps_failed for run in runs):
            reasons.append(f"{count(unchecked, 'step')} could not be checked.")
        if is_damaged:
            reasons.append("Part of the record is lost; see the notes.")
        if not reasons:
            said = [f"No finding, with {checked} checked.", *messages.gaps(runs)]
            return accounts.verdict(runs[0]), " ".join(said)
        if idle < len(runs):
            reasons.append(f"The rest has no finding, with {checked} checked.")
        return COULD_NOT_CHECK, " ".join(reasons)

    def _judge_scans(self, is_damaged: bool) -> tuple[str, str]:
        if not (scans := [gpu.scans.values() for gpu in self.gpus if gpu.scans]):
            nothing = "No event log or report could be read. protect() writes one if given run_dir."
            return COULD_NOT_CHECK, nothing
        if is_damaged or not all("passed" in each for each in scans):
            return COULD_NOT_CHECK, "This is no pass; see the notes."
        gpus = count(len(scans), "GPU")
        return CLEAN, f"No fault showed in a scan of {gpus}, which does not prove a GPU sound."

    @property
    def simulation(self) -> str | None:
        """What to say if any run was simulated."""
        if 0 < (simulated := sum(self._simulated)) < len(self.runs):
            return f"In {simulated} of {len(self.runs)} runs the GPU was simulated."
        return messages.SIMULATED if simulated else None

    def advice(self) -> Iterator[tuple[str, str | None]]:
        """All that there is to do: sentences, some with a command."""
        for gpu in self.suspects[:3]:
            where = f"{gpu.device} on {gpu.host or 'its host'}"
            if policy.must_go(gpu, planted=self.has_planted_faults):
                text = f"Take {where} out of service, and scan it there:"
            else:
                text = f"Scan {where}. If it passes, keep it under watch with every=1:"
            yield text, messages.scan_command(gpu.device)
        if len(self.suspects) > 3:
            yield f"Do likewise for {count(len(self.suspects) - 3, 'more GPU')}.", None
        if not (self.runs and (last := self.runs[0]).has_finding):
            return
        if not self.suspects:
            yield "Add the logs of the missing ranks: they say which GPU it was.", None
        which = f" in run {last.id[:8]}" if len(self.runs) > 1 else ""
        doubt = f"In doubt{which}: {accounts.doubt(last)}."
        if last.restart:
            yield f"{doubt} {messages.RESTART}", last.restart
        elif policy.is_undone(last, self._stops.get(last.source.parent, ())):
            yield f"{doubt} corechecker run has rolled that back.", None
        else:
            yield f"{doubt} Resume from an earlier checkpoint.", None
        for file in self.evidence[-3:]:
            text = "Replay the evidence on its GPU and on a sound one. It holds your data:"
            yield text, messages.replay_command(file, simulated=last.simulated)

    def to_json(self) -> str:
        names = "verdict", "headline", "simulated", "findings", "faulty_sms", "notes"
        return SUMMARY.dumps(
            outcome=self.outcome.to_dict(),
            **{name: getattr(self, name) for name in names},
            evidence=[str(path) for path in self.evidence],
            restarts=[restarts.stop_as_json(s) for stops in self._stops.values() for s in stops],
            runs=list(map(accounts.run_as_json, self.runs)),
            gpus=list(map(accounts.gpu_as_json, self.gpus)),
        )

    def remarks(self) -> Iterator[str]:
        for run in self.runs:
            name = f"Run {run.id[:8]}"
            if missing := some([str(rank) for rank in run.missing_ranks]):
                unlogged = run.findings - run.findings_logged
                made = f", with {count(unlogged, 'finding')} that only it describes" * (
                    unlogged > 0
                )
                yield (
                    f"{name}: the log of rank {missing} is missing{made}. The verdict is shared, "
                    "so the other logs have it."
                )
            if run.unfinished:
                yield (
                    f"{name} has {count(run.unfinished, 'log')} with no end: it is still running, "
                    "was killed, was not closed or could not write. Later steps are not in this "
                    "report."
                )
        for gpu in self.gpus:
            if len(gpu.boots) > 1:
                yield f"{gpu.device} had findings in several boots. SM ids may change at a boot."
