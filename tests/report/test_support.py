"""Declared graph support beside what the cases have shown."""

import pytest
from msgspec.structs import replace

from cgcheck.core.finding import Finding
from cgcheck.core.step import StepId
from cgcheck.report.content import make_report
from cgcheck.report.html import render_html
from cgcheck.report.markdown import render_markdown
from cgcheck.report.support import support_table
from cgcheck.report.terminal import render_terminal
from cgcheck.results.run import EngineRecord
from tests.samples import case, run

SINGLE = "UNIFORM_SINGLE_TOKEN_DECODE"
KNOWN = "but for known bugs in llama"


def full(graphs, batch, verdict="pass", **changes):
    return replace(case("a", verdict, batch=batch, **changes), id=f"ANY/llama/{graphs}/{batch}")


DECODE, DRAFTS = full("FULL_AND_PIECEWISE", "decode"), full("FULL_AND_PIECEWISE", "speculative")
ALWAYS_WRONG = (Finding("reference-mismatch", "off"),)
IN_ITS_CONTEXT = (
    Finding("padding-leak", "off", at=StepId(1, 1), mode="full"),
    Finding("output-mismatch", "off", at=StepId(2, 2, context=True), mode="piecewise"),
)


@pytest.mark.parametrize(
    ("cases", "verified"),
    [
        ([DECODE, DRAFTS, full("FULL", "mixed")], "ALWAYS"),
        ([DECODE, DRAFTS, full("FULL", "mixed", "unsupported")], "UNIFORM_BATCH"),
        ([full("FULL", "decode"), full("FULL_AND_PIECEWISE", "mixed")], SINGLE),
        ([DECODE, DRAFTS, full("FULL", "decode", "fail")], "UNIFORM_BATCH, REFUTED"),
        ([DECODE, full("FULL_DECODE_ONLY", "decode", "known")], f"{SINGLE}, {KNOWN}"),
        ([full("FULL_DECODE_ONLY", "decode", "fail"), full("FULL", "mixed")], "nothing, REFUTED"),
        ([full("FULL", "mixed", "fail", findings=ALWAYS_WRONG)], "nothing"),
        ([DECODE, full("FULL_DECODE_ONLY", "decode", "fail", findings=ALWAYS_WRONG)], "nothing"),
        ([DECODE, full("FULL_DECODE_ONLY", "decode", "known", findings=ALWAYS_WRONG)], SINGLE),
        ([DECODE, full("FULL_AND_PIECEWISE", "decode", "fail", findings=IN_ITS_CONTEXT)], SINGLE),
        ([full("FULL", "decode", "fail", findings=IN_ITS_CONTEXT[:1])], "nothing, REFUTED"),
        ([full("FULL", "mixed", "fail"), case("b", "fail", mode="piecewise")], "nothing"),
    ],
)
def test_a_claim_is_verified_by_its_own_kind_of_batch_and_refuted_only_by_its_graphs(
    cases, verified
):
    (row,) = support_table(run(*cases, declared={"ANY": ("ALWAYS",)})).rows
    assert [cell.text for cell in row[:3]] == ["ANY", "ALWAYS", verified]


def test_a_claim_is_not_verified_for_a_kind_of_batch_that_did_not_run():
    def last_cells(*cases, drafter=False):
        engines = [EngineRecord("ANY/llama/FULL", "ALWAYS", "FULL", 0.01, 0.03, drafter=drafter)]
        (row,) = support_table(run(*cases, declared={"ANY": ("ALWAYS",)}, engines=engines)).rows
        return [cell.text for cell in row[2:]]

    mixed = full("FULL", "mixed")
    assert last_cells(DECODE, mixed, drafter=True) == [SINGLE, "draft tokens"]
    assert last_cells(DECODE, DRAFTS, mixed) == ["ALWAYS", "a drafter's passes"]
    assert last_cells(DECODE, DRAFTS, mixed, drafter=True) == ["ALWAYS", ""]


@pytest.mark.parametrize(
    "render", [render_html, render_markdown, lambda report: render_terminal(report, False)]
)
def test_every_form_of_the_report_names_the_case_that_refutes_a_claim(render):
    result = run(DECODE, full("FULL", "mixed", "fail"), declared={"ANY": ("ALWAYS",)})
    text = " ".join(render(make_report(None, result)).split())
    assert (
        "ANY declares ALWAYS, and FULL graphs go wrong in 1 case, such as ANY/llama/FULL/" in text
    )
