import base64
import csv
import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from eval import compare, outputs, plots, report_tables, summary, tables
from eval.results import Results
from eval.sheet import Sheet
from eval.trial import Trial
from tests.eval.test_summary import trial

FIXTURES = [Path(__file__).parents[1] / "fixtures" / f"eval-results-v{n}.json" for n in range(1, 5)]
AWKWARD = r"=1+1 <b>&$\input{x}$ 50%_#"


def table(out, name):
    return list(csv.DictReader((out / "tables" / f"{name}.csv").read_text().splitlines()))


def sheets_of(*trials):
    results = Results.load(FIXTURES[0])
    results.trials, results.settings["weights"] = list(trials), "random"
    return report_tables.sheets(results)


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """The trials of all versions, which between them have every experiment."""
    out, results = tmp_path_factory.mktemp("published"), Results.load(FIXTURES[0])
    results.trials = [each for file in FIXTURES for each in Results.load(file).trials]
    assert {each.experiment for each in results.trials} == set(summary.EXPERIMENTS)
    results.invocations[0]["command"] += " --data <script>&.txt"
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(tables, "FOLDER", out / "none")
        assert outputs.publish(results, out) == 0
    return out


def test_every_version_opens_whole(published):
    blank = vars(Trial(experiment="", fault="", number=0))
    stored = [each for file in FIXTURES for each in json.loads(file.read_text())["trials"]]
    saved = json.loads((published / "results.json").read_text())
    assert saved["trials"] == [blank | each for each in stored]
    assert json.loads(FIXTURES[-1].read_text())["version"] == saved["version"]


def test_the_page_needs_nothing_else(published):
    page = (published / "report.html").read_text()
    assert "--data &lt;script&gt;&amp;.txt" in page
    assert re.findall(r'(?:src|href)="(.{14})', page) == ["data:image/svg"] * 5
    assert "Nothing on this page was measured on a GPU" in page
    assert "The simulator's time says nothing" in page
    assert all(f"<h3>{title}</h3>" in page for title in ("One-off", "Exactly repeating"))


def test_a_tiny_page_leads_with_its_results(published):
    page = (published / "report.html").read_text()
    assert re.findall("<h2>(.*)</h2>", page)[:2] == ["Results", "Targets"]
    assert "no target" not in page
    assert {row["Status"] for row in table(published, "targets")} == {"met", "too few trials"}
    assert table(published, "other-rates")


def test_each_table_and_figure_of_the_page_is_a_file(published):
    names = re.findall('<table id="(.*)"', (published / "report.html").read_text())
    files = {re.sub(r"\.\d+", "", path.name) for path in (published / "tables").iterdir()}
    assert files == {f"{name}.{kind}" for name in names for kind in ("csv", "tex")}
    figures = [path.read_bytes() for path in (published / "figures").glob("*.pdf")]
    assert [(pdf[:5], b"/Type3" in pdf) for pdf in figures] == [(b"%PDF-", False)] * 5


def test_a_rate_keeps_its_numbers_in_csv_and_its_interval_in_latex():
    sheet = Sheet(("Name", "Found"), [("a", summary.rate([1] * 8 + [0] * 2)), ("b", None)])
    head, first, second = csv.reader(sheet.csv("Simulated.").splitlines())
    assert head == ["Name", "Found: count", "Found: of", "Found: low", "Found: high", "Obtained"]
    assert list(map(float, first[1:-1])) == pytest.approx([8, 10, 0.4439, 0.9748], abs=1e-4)
    assert second == ["b", "", "", "", "", "Simulated."]
    assert re.search(r"a & \S+ 8/10 .* 44.3\\mbox{--}97.5\\%}", *sheet.tex("Simulated."))


def test_a_users_text_stays_text():
    sheet = Sheet((AWKWARD,), [("[x]",), (AWKWARD,)])
    first, last = zip(*csv.reader(sheet.csv(AWKWARD).splitlines()), strict=True)
    assert (first, last[1]) == ((f"'{AWKWARD}", "[x]", f"'{AWKWARD}"), f"'{AWKWARD}")
    escaped = r"=1+1 \textless{}b\textgreater{}\&\$\textbackslash{}input\{x\}\$ 50\%\_\#"
    (tex,) = sheet.tex(AWKWARD)
    assert (tex.count(escaped), tex.count("{[}x{]}")) == (3, 1)


def test_each_table_and_figure_says_how_it_was_obtained(published):
    origin, page = "Simulated: a tiny copy of llama3.2-1b.", (published / "report.html").read_text()
    assert all(origin in path.read_text() for path in (published / "tables").iterdir())
    assert page.count(f"<caption>{origin}") == page.count("<table")
    figures = re.findall('base64,(.*)"', page)
    assert [origin.encode() in base64.b64decode(svg) for svg in figures] == [True] * 5


def test_a_table_too_large_for_a_page_is_divided_and_loses_no_cell():
    rows = [[f"r{i}", *(f"cell{i}x{j}y" for j in range(30))] for i in range(100)]
    pages = Sheet(["Row", *map(str, range(30))], rows).tex("Simulated.")
    assert len(pages) > 4
    assert sorted(re.findall(r"cell\w+", "".join(pages))) == sorted(c for r in rows for c in r[1:])


@pytest.mark.slow
@pytest.mark.parametrize("report", ["campaign", "comparison"])
def test_every_table_and_figure_fits_a_two_column_paper(published, tmp_path, report):
    """Needs pdflatex and booktabs: Debian's texlive-latex-recommended."""
    if report == "comparison":
        folders = [tmp_path / f"{AWKWARD}{i}" for i in range(5)]
        for folder in folders:
            shutil.copytree(published, folder)
        published = tmp_path / "out"
        assert compare.main([*map(str, folders), "--out", str(published)]) == 0
    assert overfull_boxes(published, tmp_path) == []


def overfull_boxes(out, folder):
    """Sets a report's files in ``folder``/paper.pdf, each at its own size."""
    parts = [rf"\input{{{path}}}" for path in sorted(out.glob("tables/*.tex"))]
    for path in sorted(out.glob("figures/*.pdf")):
        width = float(re.search(rb"/MediaBox \[ 0 0 (\S+)", path.read_bytes())[1]) / 72
        assert width in (plots.COLUMN, plots.TEXT)
        parts.append(rf"\includegraphics{{{path}}}")
    floats = (rf"\begin{{table*}}[p]\caption{{A}}{x}\end{{table*}}\clearpage" for x in parts)
    (folder / "paper.tex").write_text(
        r"\documentclass[twocolumn]{article}\usepackage{booktabs,graphicx}"
        r"\usepackage[text={6.75in,9in}]{geometry}"
        rf"\begin{{document}}{''.join(floats)}\end{{document}}"
    )
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "paper.tex"]
    log = subprocess.check_output(command, cwd=folder, text=True, errors="replace")
    assert f"({len(parts)} pages" in log.replace("\n", "")
    return re.findall(r"Overfull.*|Float too large.*", log)


def test_what_sdcguard_declined_in_older_results_is_set_apart(tmp_path):
    stored = json.loads(FIXTURES[2].read_text())
    found = {"corechecker": True, "sdcguard": False}
    stored["trials"] = [stored["trials"][0] | {"fault": "fp32-only", "detected": found}]
    stored["trials"][0] |= {"experiment": "onset", "changed": True}
    (tmp_path / "old.json").write_text(json.dumps(stored))
    sheets = sheets_of(*Results.load(tmp_path / "old.json").trials)
    assert sheets["declined"].rows == [("fp32-only", "onset", "sdcguard", 1, summary.rate([1]))]
    assert sheets["detectors"].rows[0][4].of == 0


def test_every_miss_is_listed():
    sheets = sheets_of(
        trial(exact=True),
        trial(found=False, changed=False),
        trial("element", "1e-4", False, exact=False),
        trial("onset", "once", named=[], exact=True, drawn="bit=3"),
        trial("onset", "below-limit", exact=False),
        trial("repeating", "norm", False, planted=[], site="mean"),
    )
    assert sheets["missed"].rows == [
        ("below-limit", "onset", 1, 0, 0, 1),
        ("once", "onset", 1, 0, 1, 0),
        ("1e-4", "element", 1, 1, 1, 1),
        ("norm", "repeating", 1, 1, 0, 0),
    ]
    assert sheets["missed-trials"].rows[1] == ("onset", "once", 0, "SM not named", "bit=3")


def test_an_interval_has_its_overhead_where_a_gpu_has_measured_it(tmp_path):
    rows = [("G", "c", "llama3.2-1b", "every=4", 0.025), ("G", "c", "x", "every=1", 0.025)]
    tables.OVERHEAD.merge(rows, tmp_path)
    trials = [
        trial("interval", f"every={every} strikes=1", steps_to_detection=n, strikes_passed=0)
        for every in (1, 4)
        for n in range(1, 101)
    ]
    shown = [(row[0], row[3].value, row[4], row[6]) for row in sheets_of(*trials)["intervals"].rows]
    assert shown == [(1, 50.5, 95, "not measured"), (4, 50.5, 95, "2.5% on G, commit c")]


@pytest.mark.parametrize(
    ("plot", "key", "axis"), [(plots.by_size, "1", 0), (plots.by_fault, "mix", 1)]
)
def test_equal_rates_have_their_error_bars_apart(plot, key, axis):
    panels = plot({name: {key: summary.rate([1, 0])} for name in "abcd"}).axes
    places = {
        (axes, bars.get_segments()[0][0][axis]) for axes in panels for bars in axes.collections
    }
    assert len(places) == 4


def test_campaigns_of_any_version_stand_side_by_side(tmp_path):
    (mine := tmp_path / AWKWARD).mkdir()
    shutil.copy(FIXTURES[2], mine / "results.json")
    other = tmp_path / "other.json"
    other.write_text(FIXTURES[2].read_text().replace("llama3.2-1b", "qwen3-1.7b"), "utf-16")
    out = tmp_path / "out"
    assert compare.main([*map(str, (mine, FIXTURES[0], other)), "--out", str(out)]) == 0
    names = [f"llama3.2-1b ({mine})", f"llama3.2-1b ({FIXTURES[0]})", "qwen3-1.7b"]
    assert [row["Campaign"] for row in table(out, "campaigns")] == names
    mix = table(out, "headline")[0]
    assert [mix[f"{name}: of"] for name in names] == ["1", "", "1"]
    assert "<b>" not in (out / "report.html").read_text()
    assert len(list((out / "figures").iterdir())) == 2
    assert compare.main([str(FIXTURES[0]), "--out", str(out)]) == 0
    assert [*out.glob("*/onset.*"), *out.glob("*/detection-by-fault.*")] == []


@pytest.mark.parametrize(
    ("old", "new", "out", "message"),
    [
        ("", "", "", "whose report would be lost"),
        ("{", "", "out", "cannot be read"),
        ('"model"', '"other"', "out", "is damaged"),
        ('"fault": "mix"', '"fault": "other"', "out", "is damaged"),
    ],
)
def test_what_cannot_be_compared_is_refused(tmp_path, capsys, old, new, out, message):
    (tmp_path / "results.json").write_text(FIXTURES[2].read_text().replace(old, new))
    assert compare.main([str(tmp_path), "--out", str(tmp_path / out)]) == 2
    assert message in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["results.json"]
