import re
import shlex
import subprocess
import sys

import pytest
from markdown_it import MarkdownIt
from msgspec.structs import replace

from cgcheck.core.errors import Status
from cgcheck.core.finding import CHECKS, Finding
from cgcheck.core.known import BugMet
from cgcheck.core.survey import Environment
from cgcheck.planning.selection import Selection, Shard
from cgcheck.report.content import make_report
from cgcheck.report.failure import describe_failure
from cgcheck.report.html import render_html
from cgcheck.report.markdown import MAX_BYTES, render_markdown
from cgcheck.report.terminal import render_terminal
from cgcheck.results.run import EngineRecord
from tests.samples import MOVED, case, run, saved

HOSTILE = "<img src=x> `$(id)` ``` | **b** _i_ [l](http://x.y) www.x.y &lt; \x1b[2J\n# h"
RACE = "multi-mtp-shift-race"
HAZARD = Finding("padding-leak", "NaN in a padding row.", hazard=True)


def topics(old, new):
    return {section.topic: section.size for section in make_report(old, new).sections}


def record(**changes):
    return [replace(EngineRecord("ANY/llama/full", "ALWAYS", "FULL", 0.01, 0.03), **changes)]


@pytest.mark.parametrize(
    ("was", "now", "topic", "status"),
    [
        ("pass", "fail", "Regressions", 1),
        ("pass", "unsupported", "Regressions", 1),
        ("pass", "error", "Regressions", 1),
        ("known", "fail", "Regressions", 1),
        ("fail", "pass", "Fixes", 0),
        ("unsupported", "pass", "Fixes", 0),
        ("pass", "known", "Regressions", 1),
        ("fail", "error", "Other changes", 3),
        ("fail", "fail", "Failures", 0),
    ],
)
def test_a_change_of_verdict_has_its_place_and_its_status(was, now, topic, status):
    old, new = run(case("a", was)), run(case("a", now))
    assert topics(old, new) == {topic: 1}
    assert make_report(old, new).status == status


def test_a_vanished_case_and_a_new_failing_one_are_regressions():
    old, new = run(case("a"), case("b")), run(case("a"), case("c", "fail"), case("d"))
    assert topics(old, new) == {"Regressions": 2, "New cases": 1}


def test_a_failure_with_a_further_kind_of_finding_is_a_regression():
    worse = case("a", "fail", findings=(MOVED, Finding("crash", "SIGSEGV")))
    assert topics(run(case("a", "fail")), run(worse)) == {"Regressions": 1}


def test_other_addresses_and_ordinary_noise_are_no_change():
    moved = replace(MOVED, message="elsewhere", captured="0x9", replayed="0xa")
    old = run(case("a", "known"), case("b", error=0.003), engines=record())
    new = run(case("a", "known", findings=(moved,)), case("b", error=0.009), engines=record())
    assert make_report(old, new).outcome == "No change"


def test_the_sections_come_in_the_order_of_their_weight():
    old = run(
        *(case("a"), case("b", "fail"), case("c"), case("d", error=0.008)),
        engines=record(stable=("x",)),
    )
    new = run(
        *(case("d", error=0.025), case("c", findings=(HAZARD,)), case("b"), case("a", "fail")),
        case("e", backend="OTHER"),
        engines=record(moving=("x",)),
        environment=Environment("NVIDIA H100", vllm="0.36.0", torch="2.11.0"),
    )
    assert list(topics(old, new)) == [
        *("Regressions", "New hazards", "Errors that grew", "Address stability"),
        *("Fixes", "New cases", "Environment"),
    ]


def test_a_tensor_that_did_not_move_in_fewer_cases_has_not_become_stable():
    old = run(case("a"), case("b"), engines=record(moving=("x",)))
    new = run(case("a"), engines=record(stable=("x",)), selection=Selection(only=("a",)))
    assert topics(old, new) == {}


@pytest.mark.parametrize(
    "selection",
    [
        Selection(backends=("ANY",), modes=("full",)),
        Selection(engines=("any/FULL",)),
        Selection(only=("a", "b")),
        Selection(shard=Shard(0, 2, ("ANY/llama/full",))),
    ],
)
def test_a_selection_is_compared_on_that_selection(selection):
    old = run(case("a"), case("b"), case("c", backend="OTHER"), case("d", mode="eager"))
    assert topics(old, run(case("a"), case("b"), selection=selection)) == {}
    assert topics(old, run(case("a"), selection=selection)) == {"Regressions": 1}


def test_a_scenario_that_left_the_user_s_file_has_vanished():
    def of_file(*names):
        return run(*map(case, names), selection=Selection(files=("my.toml",), scenarios=names))

    assert topics(of_file("a", "b"), of_file("a")) == {"Regressions": 1}


def test_an_incomplete_run_never_passes_and_its_missing_cases_are_not_regressions():
    old, new = run(case("a"), case("b")), run(case("a"), incomplete="interrupted")
    assert topics(old, new) == {"Missing cases": 1}
    assert [make_report(*pair).status for pair in [(old, new), (None, new), (new, old)]] == [3] * 3


def test_another_gpu_is_compared_with_a_warning():
    report = make_report(run(case()), run(case(), device="NVIDIA H200"))
    assert report.status == 0 and "devices differ" in report.warnings[0]


def test_an_emulated_run_is_never_compared_with_a_gpu_s(cgcheck, tmp_path):
    old = saved(tmp_path / "old", run(case()))
    new = saved(tmp_path / "new", run(case(), device="emulated"))
    status, text = cgcheck("report", old, new)
    assert status == 2 and "emulated run cannot be compared" in text


def test_many_failures_of_one_cause_are_shown_once():
    names = [f"s{n}" for n in range(50)]
    report = make_report(run(*map(case, names)), run(*(case(name, "fail") for name in names)))
    text = render_terminal(report, colour=False)
    assert text.count("moved-pointer") == 1 and "49 more cases like it" in text


def hostile_report():
    bad = case(HOSTILE, "fail", backend=HOSTILE, findings=(replace(MOVED, message=HOSTILE),))
    notes = {"not_checked": (HOSTILE,), "incomplete": HOSTILE, "device": HOSTILE}
    return make_report(run(case()), run(bad, **notes))


def test_text_stays_text_in_markdown():
    page = MarkdownIt("commonmark").enable("table").render(render_markdown(hostile_report()))
    ours = {"h2", "h3", "h4", "p", "pre", "code", "blockquote", "ul", "li", "strong"}
    ours |= {"table", "thead", "tbody", "tr", "th", "td"}
    assert set(re.findall(r"<(\w+)", page)) <= ours
    assert "<strong>b" not in page and page.count("<td") == 2 * 7 + 4 and "&amp;lt;" in page


def test_text_cannot_steer_the_terminal():
    text = render_terminal(hostile_report(), colour=False)
    assert "\x1b" not in text and "\n# h" not in text and r"\x1b[2J" in text


def test_a_printed_command_gives_a_shell_exactly_its_arguments():
    arguments = ("--only", "it's $(id); `x` *")
    line = describe_failure(case("a", "fail", repeat=arguments)).splitlines()[-1]
    assert shlex.split(line) == ["Repeat:", "cgcheck", "run", *arguments]


def test_markdown_fits_its_limit_and_keeps_the_summary():
    long = (replace(MOVED, message="é" * 5000, log="x\n" * 99),) * 9
    cases = [case("a", "fail", backend=f"B{n}", findings=long) for n in range(500)]
    text = render_markdown(make_report(None, run(*cases)))
    assert len(text.encode()) <= MAX_BYTES and "500 cases" in text and "did not fit" in text


def test_reporting_imports_neither_torch_nor_vllm(tmp_path):
    folder = saved(tmp_path, run(case()))
    arguments = ["report", folder, folder, "--html", tmp_path / "page.html"]
    command = [sys.executable, "-X", "importtime", "-m", "cgcheck", *arguments]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "cgcheck.report.html" in imports and not re.search(r"\| +(torch|vllm)\b", imports)


def test_a_check_that_a_passing_case_has_lost_is_a_regression_and_an_older_result_loses_none():
    every, fewer = run(case(checks=CHECKS)), run(case(checks=("mode", "eager")))
    assert topics(every, fewer) == {"Regressions": 1}
    assert topics(run(case()), fewer) == topics(every, run(case())) == topics(fewer, every) == {}


def test_chance_excuses_a_lost_exact_check_only_on_an_engine_whose_bits_always_varied():
    varies = (Finding("unrepeatable", "Other bits.", hazard=True),)
    exact = case("a", checks=("mode", "bits"))
    lost = case("a", checks=("mode",), findings=varies, waived={"bits": "chance"})
    assert "Regressions" in topics(run(exact), run(lost))
    other = case("b", findings=varies)
    assert "Regressions" not in topics(run(exact, other), run(lost, other))


@pytest.mark.parametrize(
    ("met", "appears", "goes"),
    [
        ([(RACE, "proved")], "Other changes", "Other changes"),
        ([(RACE, "signature")], "Regressions", "Fixes"),
        ([(RACE, "proved"), ("flash-attn-window", "proved")], "Regressions", "Fixes"),
    ],
)
def test_a_race_that_its_patch_proves_is_neither_a_regression_nor_a_fix(met, appears, goes):
    shown = run(case(verdict="known", bugs=tuple(BugMet(*each, "") for each in met)))
    assert (topics(run(case()), shown), topics(shown, run(case()))) == ({appears: 1}, {goes: 1})


@pytest.mark.parametrize(
    ("was", "now"),
    [("known", "unsupported"), ("known", None), ("pass", None)],
)
def test_a_backend_that_ceases_to_run_is_a_regression(was, now):
    stays = case(backend="OTHER")
    new = run(stays, *([case(verdict=now)] if now else []))
    assert make_report(run(stays, case(verdict=was)), new).outcome == "1 regression"


def test_each_form_counts_the_waivers_by_reason():
    waived = [{"bits": f"raises ValueError on {rows} rows"} for rows in (3, 5)]
    report = make_report(None, run(case("a", waived=waived[0]), case("b", waived=waived[1])))
    assert re.search(r"bits +2 +raises ValueError on 3 rows", render_terminal(report, False))
    assert all("on 3 rows" in text for text in (render_markdown(report), render_html(report)))


def test_a_backend_that_refuses_every_setup_breaks_the_run_unless_a_user_s_model_is_why():
    refused = case(verdict="unsupported", backend="MINE", refusal="NotImplementedError: later")
    report = make_report(None, run(case(), refused))
    assert report.status == 3 and "MINE was not checked" in report.outcome
    assert "NotImplementedError: later" in report.outcome
    assert make_report(None, run(case(), refused, case("b", backend="MINE"))).status == 0
    for named, status in (((), 0), (("ANY", "MINE"), 3)):
        of_a_model = run(case(), refused, selection=Selection(named, model="mine"))
        report = make_report(None, of_a_model)
        assert report.status == status and "later" in render_terminal(report, False)


def test_each_form_counts_the_cases_that_each_check_ran_on():
    report = make_report(None, run(case("a", checks=CHECKS), case("b", checks=("backend", "mode"))))
    assert "ANY 2 2 2 1 1 1 1 1 1" in " ".join(render_terminal(report, colour=False).split())
    assert "| ANY | 2 | 2 | 2 | 1 | 1 |" in render_markdown(report)


@pytest.mark.parametrize(
    "render", [render_html, render_markdown, lambda r: render_terminal(r, False)]
)
def test_the_grid_leads_with_passes_beside_known_cases_and_new_passes_come_last(render):
    old = run(case("a"), case("b"), case("c", "known"))
    new = run(case("a"), case("b", "fail"), case("c", "known"), case("d"))
    text = render(make_report(old, new)).replace("\\", "")
    text = re.sub(r"</span> <span[^>]*>", " + ", text)
    places = [text.index(part) for part in ("2 + 1 known + 1 fail", "Regressions (", "New cases (")]
    assert places == sorted(places)


def test_a_run_of_one_backend_does_not_list_the_others():
    others = {"backends_not_run": {"OTHER": "not selected"}}
    for selection, listed in ((Selection(), True), (Selection(backends=("ANY",)), False)):
        report = make_report(None, run(case("a"), selection=selection, **others))
        assert ("Not run: 1 other" in render_terminal(report, False)) == listed


def test_a_case_that_another_kind_of_gpu_lacks_is_no_regression():
    old, cases = run(case("a"), case("b"), case("c")), (case("a"), case("b", "unsupported"))
    assert make_report(old, run(*cases)).status == Status.FAILED
    assert make_report(old, run(*cases, device="NVIDIA L4")).status == Status.PASSED
    assert make_report(old, run(case("a", "fail"), device="NVIDIA L4")).status == Status.FAILED


def test_the_findings_of_a_case_are_compared_with_each_other_only_in_linear_number():
    class Kind(str):
        comparisons = 0
        __hash__ = str.__hash__

        def __eq__(self, other):
            Kind.comparisons += 1
            return str.__eq__(self, other)

    findings = tuple(Finding(Kind("crash"), f"finding {n}") for n in range(2000))
    report = make_report(None, run(case("a", "fail", findings=findings)))
    assert "and 1988 more" in render_terminal(report, False) and render_markdown(report)
    assert Kind.comparisons < 100 * len(findings)
