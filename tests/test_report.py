"""Stored reports stay readable."""

import json
from pathlib import Path

import pytest

from corechecker import Report

STORED = (Path(__file__).parent / "fixtures" / "report-v1.json").read_text()


def test_version_1_opens_whole():
    report = Report.from_json(STORED)
    assert report.faulty_sms == {"simulated-0": [17]}
    assert report.findings[0].shape == (1, 1056, 64, 64)
    assert json.loads(report.to_json()).items() >= json.loads(STORED).items()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_report_saved_again_on_windows(encoding):
    text = STORED.replace("\n", "\r\n")
    assert Report.from_json(text.encode(encoding)) == Report.from_json("\ufeff" + text)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (STORED[:-20], "not a whole"),
        ("[]", "not a corechecker report"),
        (STORED.replace('"version": 1', '"version": 2'), "Upgrade"),
        (STORED.replace('"outcome"', '"other"'), "damaged"),
    ],
    ids=["torn", "foreign", "newer", "damaged"],
)
def test_what_cannot_be_read_is_explained(text, complaint):
    with pytest.raises(ValueError, match=complaint):
        Report.from_json(text)
