"""The four decisions, case by case."""

from pathlib import Path

import hypothesis.strategies as st
import pytest
from hypothesis import given

from corechecker import policy
from corechecker.record.checkpoint import Checkpoint
from corechecker.record.gpus import GpuRecord
from corechecker.record.manifest import CheckRecord, Contents, FindingNote, Manifest
from tests.reporting.support import finding

TIED = {"check": "replica", "tied_with": (1,)}


@pytest.mark.parametrize(
    ("findings", "facts", "blame", "pattern"),
    [
        ([], {}, None, None),
        ([TIED, TIED | {"step": 8}], {}, None, None),
        ([{}], {}, "a finding names it", "one-off"),
        ([{}, {}], {}, "a finding names it", "one-off"),
        ([{}, TIED | {"step": 8}], {}, "a finding names it", "one-off"),
        ([{}, {"step": 8}], {}, "a finding names it", "recurring"),
        ([TIED, {"check": "scan"}], {}, "it failed a scan", "recurring"),
        ([TIED], {"failed_scan": True}, "it failed a scan", "recurring"),
        ([TIED], {"convicted": {17, 4}}, "SM 4, 17 convicted", "recurring"),
    ],
)
def test_which_gpu_is_to_blame(findings, facts, blame, pattern):
    gpu, found = GpuRecord("GPU-a1", **facts), [finding(**fields) for fields in findings]
    for each in found:
        gpu.add(each)
    assert (policy.blame(gpu), policy.pattern(gpu)) == (blame, pattern)
    if not gpu.failed_scan or not facts:  # a step hears of a scan only as a finding
        convicted = {gpu.device: list(gpu.convicted)} if gpu.convicted else {}
        assert policy.blamed(found, convicted) == [gpu.device] * bool(blame)


@pytest.mark.parametrize(
    ("on_fault", "outcomes", "problems", "stops"),
    [
        ("raise", [], [], False),
        ("raise", ["repaired"], [], True),
        ("raise", ["outvoted"], [], True),
        ("raise", [], ["no witness"], True),
        ("continue", [], [], False),
        ("continue", ["repaired", "outvoted", "unexplained"], [], False),
        ("continue", ["repaired", "unresolved"], [], True),
        ("continue", ["repaired"], ["no witness"], True),
        ("continue", [], ["no witness"], True),
    ],
)
def test_whether_the_job_stops(on_fault, outcomes, problems, stops):
    totals = {f"GPU-{at}": {outcome: 1} for at, outcome in enumerate(outcomes)}
    assert policy.stops(on_fault, totals, problems) is stops


def saved(record=None, *, lacks=None, **facts):
    contents = Contents(step=6, lacks=lacks)
    manifest = record is not None and Manifest(
        contents=contents,
        adopted=False,
        saved_at=0,
        trust="unknown",
        record=CheckRecord(**{"steps": 6, "steps_checked": 6} | record),
        files={},
    )
    return Checkpoint(path=Path("x"), contents=contents, manifest=manifest or None, **facts)


def noted(after):
    return {Path("note"): FindingNote(devices={}, suspect_after=after)}


@pytest.mark.parametrize(
    ("checkpoint", "trust", "objection"),
    [
        (saved({}), "checked", None),
        (saved({"steps_checked": 2}), "sampled", None),
        (saved({"steps_partly_checked": 1}), "sampled", None),
        (saved({"steps_checked": 0}), "unknown", None),
        (saved(), "unknown", None),
        (saved(notes=noted(6)), "unknown", None),
        (saved(notes=noted(None)), "unknown", None),
        (saved(notes=noted(5)), "suspect", "puts steps after 5 in doubt"),
        (saved({"findings": 1}), "suspect", "saved after a finding"),
        (saved({"faulty_sms": {"GPU-a": [1]}}), "suspect", "saved after a finding"),
        (saved({"non_finite": ["w"]}), "suspect", "w holds a NaN"),
        (saved({}, marked="a finding came"), "suspect", "a finding came"),
        (saved({}, flaw="a file is short"), "checked", "a file is short"),
        (saved({}, lacks="no optimizer"), "checked", "no optimizer"),
    ],
)
def test_which_checkpoint_is_trusted(checkpoint, trust, objection):
    said = policy.objection(checkpoint)
    assert (policy.trust(checkpoint), said and objection in said) == (trust, objection and True)
    lenient = policy.objection(checkpoint, allow_suspect=True, to_train=False)
    assert lenient == checkpoint.flaw


@pytest.mark.parametrize(
    ("saved_before_step", "last_clean_step", "in_doubt"),
    [(4, 4, False), (5, 4, True), (7, 4, True), (0, 0, False), (0, None, True)],
)
def test_which_saves_a_finding_reaches(saved_before_step, last_clean_step, in_doubt):
    assert policy.is_in_doubt(saved_before_step, last_clean_step) is in_doubt


@pytest.mark.parametrize(
    ("healthy", "nodes", "loops", "gpus"),
    [
        (3, 1, [], 3),
        (3, 1, [(12, 1)], 3),
        (3, 1, [(8, 1)], 2),
        (4, 3, [(12, 1)], 4),
        (7, 1, [(12, 1), (8, 1)], 4),
        (7, 1, [(12, 2)], 6),
        (1, 1, [(8, 2)], 0),
        (4, 3, [(8, 1)], 0),
    ],
)
def test_how_many_gpus_fit_a_batch(healthy, nodes, loops, gpus):
    assert policy.most_gpus(healthy, nodes, loops) == gpus


@given(st.integers(1, 96), st.integers(1, 8), st.integers(1, 20))
def test_a_split_keeps_the_global_batch_with_the_largest_micro_batch(samples, replicas, most):
    micro_batch, accumulation = policy.split(samples * replicas, replicas, most)
    assert micro_batch * accumulation == samples
    assert [size for size in range(micro_batch, most + 1) if samples % size == 0] == [micro_batch]
