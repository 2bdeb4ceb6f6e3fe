"""Stored reports stay readable."""

import dataclasses
import json
import math
from pathlib import Path

import pytest

from corechecker import Report
from corechecker.reporting.summary import summarise

FIXTURES = Path(__file__).parents[1] / "fixtures"
STORED = (FIXTURES / "report-v1.json").read_text()


def test_version_1_opens_whole():
    report = Report.from_json(STORED)
    assert report.faulty_sms == {"simulated-0": [17]}
    assert report.findings[0].shape == (1, 1056, 64, 64)
    assert (report.findings_total, report.totals) == (2, {"simulated-0": {"repaired": 2}})
    old, new = json.loads(STORED), json.loads(report.to_json())
    for stored, read in zip(old.pop("findings"), new["findings"], strict=True):
        assert read.items() >= stored.items()
    assert new.items() >= (old | {"version": 4}).items()


def test_version_2_opens_whole():
    text = (FIXTURES / "report-v2.json").read_text()
    report = Report.from_json(text)
    assert [(f.error, f.tied_with) for f in report.findings] == [(math.inf, None), (None, (1,))]
    assert json.loads(report.to_json()).items() > (json.loads(text) | {"version": 4}).items()


def test_version_3_opens_whole():
    text = (FIXTURES / "report-v3.json").read_text()
    report = Report.from_json(text)
    assert (report.steps_partly_checked, report.steps_non_finite) == (2, 1)
    added = {"version": 4, "steps_rerun": 0, "steps_recovered": 0}
    assert json.loads(report.to_json()) == json.loads(text) | added


def test_version_4_opens_whole():
    text = (FIXTURES / "report-v4.json").read_text()
    report = Report.from_json(text)
    assert (report.steps_rerun, report.steps_recovered) == (2, 1)
    assert json.loads(report.to_json()) == json.loads(text)


def test_the_event_log_of_version_2_tells_of_the_same_reruns():
    (run,) = (summary := summarise([FIXTURES / "events-v2.jsonl"])).runs
    assert (run.steps_rerun, run.steps_recovered, summary.verdict) == (2, 1, "partly checked")


def test_an_error_of_nan_is_stored_as_plain_json():
    report = Report.from_json(STORED)
    report.findings[0] = dataclasses.replace(report.findings[0], error=math.nan)
    json.loads(report.to_json(), parse_constant=pytest.fail)
    assert Report.from_json(report.to_json()) == report


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_report_saved_again_on_windows(encoding):
    text = STORED.replace("\n", "\r\n")
    assert Report.from_json(text.encode(encoding)) == Report.from_json("\ufeff" + text)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (STORED[:-20], "not a whole"),
        ("[]", "not a corechecker report"),
        (STORED.replace('"version": 1', '"version": 5'), "Upgrade"),
        (STORED.replace('"outcome"', '"other"'), "damaged"),
    ],
    ids=["torn", "foreign", "newer", "damaged"],
)
def test_what_cannot_be_read_is_explained(text, complaint):
    with pytest.raises(ValueError, match=complaint):
        Report.from_json(text)
