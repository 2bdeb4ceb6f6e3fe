"""A pytest plugin: in CI, only a test that needs a GPU may skip."""

import os

import pytest
import torch


def is_on_a_gpu(item):
    device = getattr(getattr(item, "callspec", None), "params", {}).get("torch_device")
    return torch.cuda.is_available() if device is None else device.type == "cuda"


def _fail_if_skipped(report):
    if report.skipped and not hasattr(report, "wasxfail") and os.environ.get("CI") == "true":
        report.outcome = "failed"
        report.longrepr = f"{report.longrepr[2]}. In CI, only a test that is marked gpu may skip."
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    report = yield
    may_skip = item.get_closest_marker("gpu") or is_on_a_gpu(item)
    return report if may_skip else _fail_if_skipped(report)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _fail_if_skipped((yield))
