"""The grid, the addresses, the errors, the known bugs and the overrides, in each form."""

import html
import itertools
import re

import pytest
from msgspec.structs import replace

from cgcheck.core.errors import Status
from cgcheck.core.evidence import TensorField
from cgcheck.core.known import BugMet
from cgcheck.report.content import make_report
from cgcheck.report.html import render_html
from cgcheck.report.markdown import render_markdown
from cgcheck.report.terminal import render_terminal
from cgcheck.results.engine_records import engine_record, joined
from cgcheck.results.run import EngineRecord
from tests.samples import case, evidence, run, view

ENGINE = EngineRecord("ANY/llama/full", "UNIFORM_BATCH", "FULL", 0.01, 0.04)
FORMS = pytest.mark.parametrize(
    "render",
    [
        lambda report: html.unescape(re.sub("<[^>]*>", " ", render_html(report))),
        lambda report: re.sub(r"[*`\\]", "", render_markdown(report).replace("|", " ")),
        lambda report: render_terminal(report, False).replace("|", ""),
    ],
)


def text_of(render, new, old=None):
    return " ".join(render(make_report(old, new)).split())


def filled(left_out=None):
    places = itertools.product(("eager", "piecewise", "full"), ("decode", "mixed"), (False, True))
    due = (p for p in places if p[::2] != ("eager", True) and p[:2] != ("full", "mixed"))
    cases = [case(f"{b}{p}", mode=m, batch=b, padded=p) for m, b, p in due if (m, b, p) != left_out]
    return run(*cases, engines=[ENGINE], whole_grid=True)


def test_a_whole_run_with_an_empty_cell_is_broken_and_names_the_cell():
    assert make_report(None, filled()).status == Status.PASSED
    report = make_report(None, lacking := filled(left_out=("piecewise", "mixed", True)))
    assert report.status == Status.BROKEN and "piecewise/mixed/padded" in report.outcome
    assert make_report(None, replace(lacking, whole_grid=False)).status == Status.PASSED


def test_a_claim_of_always_makes_the_mixed_batches_of_full_graphs_due():
    claimed = replace(filled(), engines=[replace(ENGINE, graph_support="ALWAYS")])
    assert "full/mixed/unpadded, full/mixed/padded" in make_report(None, claimed).outcome


def test_a_case_that_did_not_run_in_its_mode_fills_no_cell():
    whole = filled()
    whole.cases[0] = replace(whole.cases[0], verdict="unsupported")
    assert "eager/decode/unpadded" in make_report(None, whole).outcome


@FORMS
def test_the_grid_marks_empty_and_unclaimed_cells(render):
    text = text_of(render, filled(left_out=("piecewise", "mixed", True)))
    assert "decode 1 1 1 1 1 mixed 1 1 EMPTY - -" in text


def test_an_engine_s_record_keeps_the_replay_that_says_the_most_about_each_field():
    def record(address, read_by, mode):
        field = TensorField("layer 0", "seq_lens", view(), view(address), read_by)
        return engine_record("e", evidence(fields=(field,), dispatched=mode))

    unread, stable = record(0x2000, (), "piecewise"), record(0x1000, ("kernel",), "full")
    moved = record(0x3000, ("kernel",), "full")
    assert joined(unread, stable).addresses == joined(stable, unread).addresses == stable.addresses
    assert joined(joined(stable, moved), unread).addresses == moved.addresses


@FORMS
def test_each_field_is_listed_with_both_addresses(render):
    fields = (
        TensorField("layer 0", "seq_lens", view(), view(), ("kernel",)),
        TensorField("layer 0", "table", view(0x5000), view(0x6000)),
    )
    engines = [engine_record("ANY/llama/full", evidence(fields=fields))]
    text = text_of(render, run(case(), engines=engines))
    assert "seq_lens full 0x1000 0x1000 yes yes table full 0x5000 0x6000 no no" in text


def with_errors(error):
    return run(*(case(f"s{n}", error=error) for n in range(5)), engines=[ENGINE])


@FORMS
def test_errors_are_drawn_against_the_tolerance_beside_the_baseline_s(render):
    text = text_of(render, with_errors(0.008), with_errors(0.004))
    assert re.search("this run 20% 20% .*baseline 10% 10%", text)


@pytest.mark.parametrize(("error", "outcome"), [(0.0075, "No regressions"), (0.0045, "No change")])
def test_errors_that_nearly_double_are_a_change_even_below_the_noise(error, outcome):
    assert make_report(with_errors(0.004), with_errors(error)).outcome == outcome


@FORMS
def test_a_known_bug_comes_with_its_proof_and_its_workaround(render):
    met = case("b", "known", bugs=(BugMet("linear-drafts", "proved", "Why."),))
    assert "linear-drafts 1 0 Serve without speculative" in text_of(render, run(case(), met))


@FORMS
def test_an_override_comes_with_its_reason(render):
    engines = [replace(ENGINE, overrides={"skip_tokenizer_init": "True"})]
    text = text_of(render, run(case(), engines=engines))
    assert "skip_tokenizer_init 1 Scenarios are made of token ids." in text
