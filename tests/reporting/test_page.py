"""The HTML report, in headless Chromium. It needs chromium and chromedriver on PATH."""

import contextlib
import os
import shutil
import tempfile
from xml.etree import ElementTree

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By

from corechecker.options import Options
from corechecker.reporting import page
from corechecker.reporting.event_log import EventLog
from corechecker.reporting.summary import summarise
from scripts import demo_picture
from tests.reporting.support import REPORT, finding, run, verdict

NAME = '"></td><img src=x onerror="alert(1)"><script>alert(2)</script>{{7*7}}'
OFFLINE = "disable-background-networking disable-component-update disable-sync disable-quic"


@contextlib.contextmanager
def chromium():
    program, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (program and driver):
        pytest.skip("needs chromium and chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        for flag in f"headless disable-gpu no-first-run {OFFLINE}".split():
            options.add_argument(f"--{flag}")
        options.add_argument(f"--user-data-dir={profile}")
        if os.geteuid() == 0:
            options.add_argument("--no-sandbox")  # Chromium does not start as root with it
        # Given its path, selenium does not go looking for a driver to download.
        with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
            yield browser


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def show(browser, tmp_path):
    """Opens the report of tmp_path, and returns a function that finds elements in it."""

    def open_page(width=1200):
        file = tmp_path / "report.html"
        file.write_text(page.render(summarise([tmp_path])), encoding="utf-8")
        size = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
        browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
        browser.get(file.as_uri())
        assert browser.get_log("browser") == []
        assert browser.execute_script("return performance.getEntriesByType('resource')") == []
        assert browser.execute_script("return document.documentElement.scrollWidth") <= width
        return lambda selector: browser.find_elements(By.CSS_SELECTOR, selector)

    return open_page


def texts(elements):
    return [element.text for element in elements]


def test_a_faulty_run_from_the_verdict_down(show, browser, tmp_path):
    report = run(tmp_path, steps=6, faulty=[4], every=2, name=NAME)
    find = show()
    assert texts(find("body > :first-child h1")) == ["Model in doubt"]
    assert texts(find("#verdict h3 span")) == ["Corruption"]
    assert all(time.endswith(" UTC") for time in texts(find("#findings td:first-child")))
    assert texts(find("h2")) == ["GPUs", "Findings", "Timeline", "Coverage"]
    assert "no hardware was tested" in find("#simulated")[0].text
    (convicted,), cells = find(".sms .convicted"), find(".sms li")
    assert (convicted.text, len(cells)) == ("17", 132)
    assert len({c.value_of_css_property("background-color") for c in (convicted, cells[0])}) == 2
    assert len(find("#findings tbody tr")) == report.findings_total
    assert NAME in texts(find("td.layer"))
    assert not find("img, script")
    assert browser.title == "Model in doubt · corechecker report"
    marks = [mark.get_attribute("class") for mark in find(".spans i")]
    assert marks == ["checked", "", "checked", "", "found", "checked"]
    assert find(".spans b")[0].size["height"] > 40


def test_coverage_is_to_scale_and_long_names_fit_a_phone(show, tmp_path):
    log, shares = EventLog(tmp_path, Options()), {"checksum": 0.75, "unchecked": 0.25}
    found = [finding(layer="x" * 300, host="h" * 99, device="GPU-" + "f" * 60)] * 20
    log.step_ended(verdict(*found, coverage={"flops": shares}))
    log.closed(REPORT)
    find = show(width=360)
    checked, unchecked = (bar.size["width"] for bar in find(".shares i"))
    assert checked / unchecked == pytest.approx(3, rel=0.03)
    assert "unchecked 25%" in find("#coverage")[0].text
    assert not find("#simulated")
    assert not find("td.layer")[0].is_displayed()
    find("#findings summary")[0].click()
    assert find("td.layer")[0].is_displayed()


@pytest.mark.parametrize(
    ("steps", "titles"),
    [(1, ["Model good", "Clean"]), (0, ["Model unconfirmed", "Could not check"])],
)
def test_clean_takes_a_checked_step(show, tmp_path, steps, titles):
    run(tmp_path, steps=steps)
    find = show()
    assert texts(find("h1, #verdict h3 span")) == titles
    assert not find("#findings, #next")


def test_the_demos_picture_is_text_and_fetches_nothing():
    drawn = demo_picture.draw("demo", "\x1b[31mSM <17> & [bold]\x1b[0m")
    for svg, said in ((drawn, "SM <17> & [bold]"), (demo_picture.PICTURE.read_text(), "SM 17")):
        assert said in "".join(ElementTree.fromstring(svg).itertext()).replace("\xa0", " ")
        assert svg.count("http") == svg.count('xmlns="http') == 1
