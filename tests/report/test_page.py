"""The HTML report in a real browser."""

import shutil

import pytest
from msgspec.structs import replace

from cgcheck.report.content import make_report
from cgcheck.report.html import render_html
from cgcheck.results.run import EngineRecord, StepErrors, read_run
from tests.processes import CHECKOUT
from tests.samples import MOVED, case, run

HOSTILE = "</script><img src=x onerror=document.title='owned'><!--{{ 7*7 }}\"'"


@pytest.fixture(scope="module")
def browser():
    names = ("chromium", "chromium-browser", "google-chrome")
    if not (program := next(filter(None, map(shutil.which, names)), None)):
        pytest.skip("needs Chromium on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-quic"])


@pytest.fixture
def show(browser, tmp_path):
    page = browser.new_page()
    errors, requests = [], []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda request: requests.append(request.url))

    def call(old, new):
        file = tmp_path / "report.html"
        file.write_text(render_html(make_report(old, new)), encoding="utf-8")
        page.goto(file.as_uri())
        return page

    yield call
    page.close()
    assert not errors and len(requests) == 1


def listed(page):
    return page.locator("#list summary code").all_inner_texts()


def test_the_grid_and_the_filters_narrow_the_list(show):
    cases = [case("a"), case("b", "fail"), case("c", mode="eager"), case("d", backend="OTHER")]
    page = show(run(*cases, case("gone")), run(*cases))
    assert len(listed(page)) == 5 and listed(page)[0].endswith("/b")
    page.click("#grid button.fail")
    assert listed(page) == ["ANY/llama/full/b", "ANY/llama/full/gone", "ANY/llama/full/a"]
    assert page.input_value("[name=padded]") == "true"
    page.select_option("[name=verdict]", "pass")
    assert listed(page) == ["ANY/llama/full/a"]
    page.click("text=Clear")
    page.fill("[name=text]", "MOVED-pointer")
    assert listed(page) == ["ANY/llama/full/b"]


def test_a_failure_shows_its_addresses_its_picture_and_its_command(show):
    errors = (StepErrors("step 1 of 2", (0, 1), (0.01, 0.01)), StepErrors("step 2", (1,), (0.9,)))
    failure = case(
        "b", "fail", errors=errors, repeat=("--batch", "3q1s9"), checks=("mode", "eager")
    )
    engines = [EngineRecord(failure.engine, "ALWAYS", "FULL", 0.01, 0.03)]
    page = show(run(case("a"), case("b")), run(case("a"), failure, engines=engines))
    page.click("a[data-case]")
    assert page.inner_text(".checks") == "Checks: mode, eager"
    assert page.locator("#checks td").all_inner_texts()[:3] == ["1", "0", "1"]
    assert page.inner_text(".repeat") == "cgcheck run --batch 3q1s9"
    assert page.locator(".addresses td").all_inner_texts()[1:] == ["0x1000", "0x2000"]
    colours = [cell.get_attribute("fill") for cell in page.locator("figure rect").all()]
    assert colours[0] == colours[1] != colours[2]


def test_a_long_list_comes_in_pages(show):
    page = show(None, run(*(case(f"s{n}") for n in range(150))))
    page.click("#more")
    assert len(listed(page)) == 150 and page.is_hidden("#more")


def test_text_stays_text(show):
    finding = replace(MOVED, message=HOSTILE, field=HOSTILE, log=HOSTILE)
    bad = case(HOSTILE, "fail", backend=HOSTILE, findings=(finding,), repeat=(HOSTILE,))
    page = show(None, run(bad, device=HOSTILE, backends_not_run={HOSTILE: HOSTILE}))
    page.click("a[data-case]")
    assert page.inner_text(".addresses td") == HOSTILE
    assert page.locator("img").count() == 0 and page.title() == "cgcheck: 1 failure"


@pytest.mark.parametrize("width", [1280, 390])
def test_no_table_of_nightly_is_clipped(show, width):
    nightly = read_run(CHECKOUT / "results/baselines/nvidia-h200/nightly")
    page = show(nightly, nightly)
    page.set_viewport_size({"width": width, "height": 800})
    page.evaluate("document.querySelectorAll('#fields details').forEach(d => d.open = true)")
    edges = "[...document.querySelectorAll('td, th')].map(e => e.getBoundingClientRect().right)"
    assert len(rights := page.evaluate(edges)) > 800 and max(rights) <= width
    assert page.evaluate("document.documentElement.scrollWidth") <= width
