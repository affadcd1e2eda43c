"""MTP with a module for each draft. It reads ahead in prompts, and rewrites cached tokens."""

import pytest
from msgspec.structs import replace

from cgcheck.bugs.records import built_in_bugs
from cgcheck.core.evidence import RowError
from cgcheck.results.verdict import decide
from cgcheck.scenarios.long_form import RequestTable, long_form
from tests.engines import VLLM, kinds, with_known_failures
from tests.faults.planted_faults.catalogue import EXPECTED
from tests.samples import known

SMALL = {"sizes": (4, 8), "seats": 2, "length": 64}
REJECTED = long_form("rejected", {"one": 5}, [{"one": "draft 3"}, {"one": "draft 3 accept 0"}])
LAST_CHUNK = long_form("last chunk", {"one": 6}, [{"one": "prompt 1"}])


def drafted(run):
    return {step.replayed for step in run.evidence.steps if step.id.role == "first draft"}


def test_rejected_drafts_and_a_last_chunk_within_the_lookahead_are_no_findings(start):
    run = start("", "FULL_AND_PIECEWISE", setup="multi-mtp", **SMALL)
    for scenario in (LAST_CHUNK, REJECTED):
        case = run(scenario)
        assert (case.verdict, case.findings) == ("pass", ()), case.reason
        assert {"writes", "poison", "eager", "solo"} <= set(case.checks)
    assert drafted(run) == {("piecewise",), ("full",)}


def test_a_compiled_drafter_has_only_decode_graphs_and_its_prefixes_are_still_shared(start):
    run = start("", "FULL_AND_PIECEWISE", setup="multi-mtp-served", **SMALL)
    requests = {"old": 20, "new": RequestTable("old", 16)}
    steps = [*[{"old": "draft 3"}] * 2, {"new": "prompt 4"}, {"new": "draft 3"}]
    case = run(long_form("shared", requests, steps))
    assert (case.verdict, case.findings) == ("pass", ()), case.reason
    assert drafted(run) == {(), ("full",)}
    queries = (query for step in run.evidence.steps for query in step.step.queries)
    assert next(query.start for query in queries if query.request == 1) == 16


@pytest.mark.parametrize(
    "fault",
    [
        "piecewise-graphs-run-only-the-first-mtp-module",
        "mtp-graphs-save-their-last-inputs-in-an-old-buffer",
    ],
)
def test_a_fault_in_its_graphs_is_found_in_the_drafter_s_rows(start, fault):
    case = start(fault, "FULL_AND_PIECEWISE", setup="multi-mtp", **SMALL)(REJECTED)
    assert case.verdict == "fail" and EXPECTED[fault].kind in kinds(case)
    assert {finding.at.role for finding in case.findings} == {"first draft"}


@pytest.mark.parametrize("setup", ["multi-mtp", "multi-mtp-served"])
def test_vllm_s_race_accounts_only_for_the_drafter_after_more_tokens_than_a_warp(start, setup):
    run = start("", "FULL_AND_PIECEWISE", setup=setup, **SMALL)

    def verdict_with_a_wrong_row(role):
        *_, last = (each for each in run.evidence.steps if each.id.role == role)
        wrong = replace(last, against_solo=(RowError(0, 8, 1.3),))
        steps = [wrong if each is last else each for each in run.evidence.steps]
        return decide(
            run.planned, replace(run.evidence, steps=steps), known(*built_in_bugs(), vllm=VLLM)
        ).verdict

    run("q1s33")
    assert verdict_with_a_wrong_row("first draft") == "fail"
    run("q1s34")
    assert verdict_with_a_wrong_row("first draft") == "known"
    assert verdict_with_a_wrong_row("target") == "fail"


def test_vllm_s_race_does_not_hide_a_fault_in_the_drafter(start):
    fault = "piecewise-graphs-run-only-the-first-mtp-module"
    run = start(fault, "FULL_AND_PIECEWISE", setup="multi-mtp", **SMALL)
    run("q3s36")
    case = with_known_failures(run)
    assert case.verdict == "fail" and "still fails with the known one's patch" in case.reason
