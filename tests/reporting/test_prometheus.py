"""The metrics, as the real client exposes and parses them."""

import pytest
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families

import corechecker
from corechecker.integrations.prometheus import export_metrics
from tests.reporting.support import FAULT, run, small_model, step


def total(text, name, **labels):
    families = text_string_to_metric_families(text)
    samples = [s for family in families for s in family.samples if s.name == f"corechecker_{name}"]
    return sum(sample.value for sample in samples if sample.labels.items() >= labels.items())


def test_counters_add_up_over_checkers_and_exporting_twice_is_exporting_once():
    registry = CollectorRegistry(auto_describe=True)
    export_metrics(registry=registry)
    export_metrics(registry=registry)
    reports = run(None, steps=4, every=2), run(None, steps=2, faulty=[0])
    text = generate_latest(registry).decode()
    for name in ("steps", "steps_checked", "gemms_checked", "tiles_replayed"):
        assert total(text, f"{name}_total", rank="0") == sum(getattr(r, name) for r in reports)
    assert total(text, "findings_total", device="simulated-0") == reports[1].findings_total > 0
    assert total(text, "sm_convicted") == total(text, "sm_convicted", sm="17") == 1
    assert total(text, "simulated") == total(text, "coverage_ratio", measure="flops") == 1


def test_the_textfile_has_a_finding_before_it_is_raised(tmp_path, caplog):
    model, registry = small_model(), CollectorRegistry()
    checker = corechecker.protect(model)
    export_metrics(registry=registry, textfile_dir=tmp_path)
    step(checker, model)
    with pytest.raises(corechecker.CorruptionError) as caught:
        step(checker, model, FAULT)
    (file,) = tmp_path.iterdir()
    assert total(file.read_text(), "findings_total") == len(caught.value.findings)
    file.unlink()
    tmp_path.rmdir()
    checker.close()
    assert f"could not write {file}" in caplog.text
    with pytest.raises(ValueError, match="textfile_dir"):
        export_metrics(registry=registry, textfile_dir=tmp_path)
    export_metrics(registry=registry)
