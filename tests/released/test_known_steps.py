"""Known failures in the released format, whose keys for steps are translated as they are read."""

import pytest
from msgspec.structs import replace

from cgcheck.bugs.matcher import Matcher
from cgcheck.core.evidence import CachePosition, Evidence, RowError, StrayWrite, TensorField
from cgcheck.core.step import Query, Step
from cgcheck.planning.planned_case import PlannedCase
from cgcheck.results.migrations import known_bug
from cgcheck.results.verdict import decide
from cgcheck.scenarios.scenario import Scenario
from tests.samples import engine, evidence, inspection, known, planned, view

ACCEPTS = Query(0, 0, 3, decode=True, rejected=1)
REJECTS = Query(0, 0, 3, decode=True, rejected=2)
PLAIN = Query(0, 0, 1, decode=True)
OTHER_PLAIN = Query(1, 0, 1, decode=True)
PROMPT = Query(1, 0, 4, decode=False)
PADDED = Query(1, 0, 4, decode=True, rejected=3, placeholders=True)
BOTH = {"chunk": [2, 4], "drafts_end": True}
FIRST_CHUNK, SECOND_CHUNK = (Query(0, start, 2, decode=False) for start in (0, 2))
BEHIND = {"chunk_behind_prompt": True}
OFF = (RowError(0, 8, 1.0),)


def entry(finding="reference-mismatch", **keys):
    return known_bug("mine", {"backend": "any", "finding": finding, "reason": "Why."} | keys)


def matcher(*batches):
    scenario = Scenario("mine", tuple(Step(tuple(batch)) for batch in batches))
    return Matcher(PlannedCase(engine(), scenario, None), Evidence(), "")


@pytest.mark.parametrize(
    ("steps", "batches", "first"),
    [
        (BOTH, [[ACCEPTS], [PLAIN, PROMPT], [PLAIN]], 1),
        (BOTH, [[ACCEPTS], [], [PROMPT], [PLAIN, PROMPT]], 3),
        (BOTH, [[REJECTS], [PLAIN, PROMPT]], None),
        (BOTH, [[ACCEPTS], [PLAIN], [PLAIN, PROMPT]], None),
        (BOTH, [[ACCEPTS], [ACCEPTS, PROMPT]], None),
        (BOTH, [[ACCEPTS], [PLAIN, replace(PROMPT, count=5)]], None),
        ({"chunk": [3, 4]}, [[ACCEPTS], [PROMPT]], 1),
        ({"drafts_end": True}, [[PLAIN], [ACCEPTS], [PLAIN]], 2),
        ({"uneven_decodes": True}, [[PLAIN, PROMPT], [ACCEPTS, OTHER_PLAIN]], 1),
        ({"query": [1, 1]}, [[], [PLAIN, PROMPT], [PLAIN]], 2),
        ({"length": [4, 9]}, [[PLAIN, PROMPT], [PROMPT], [PLAIN]], 1),
        ({"requests": [2, 9]}, [[PLAIN], [PLAIN, PROMPT]], 1),
        ({"requests": [0, 0]}, [[PLAIN], [], [PLAIN]], 1),
        ({"requests": [1, 9]}, [[], [PLAIN]], 1),
        ({"one_token": [1, 4]}, [[PROMPT], [PLAIN, PROMPT], [PROMPT]], 1),
        ({"one_token": [2, 4]}, [[PLAIN, PROMPT]], None),
        ({"padded_prompt": [1, 1]}, [[PLAIN], [ACCEPTS, PADDED]], 1),
        ({"padded_prompt": [2, 9]}, [[PLAIN], [ACCEPTS, PADDED]], None),
        ({"room": [0, 124]}, [[PLAIN], [PROMPT]], 1),
        ({"room": [0, 123]}, [[PLAIN], [PROMPT]], None),
        ({"uniform": True}, [[PROMPT], [PLAIN]], 1),
        (BEHIND, [[FIRST_CHUNK], [SECOND_CHUNK, PROMPT]], 1),
        (BEHIND, [[FIRST_CHUNK], [SECOND_CHUNK, replace(PROMPT, count=3)]], None),
        (BEHIND, [[FIRST_CHUNK], [replace(ACCEPTS, start=2), replace(PROMPT, count=5)]], 1),
        (BEHIND, [[FIRST_CHUNK, PROMPT], [SECOND_CHUNK]], None),
    ],
)
def test_each_key_still_means_its_kind_of_step(steps, batches, first):
    hits = (seen.hits[0].position for seen in matcher(*batches).sightings(entry(step=steps)))
    assert next(hits, None) == first


def test_a_faint_step_or_a_trigger_may_fail_and_need_not():
    for key in ("faint", "trigger"):
        both = entry(step={"chunk": [4, 4]}, **{key: {"one_token": [1, 1]}})
        assert any(matcher([PLAIN]).sightings(both)) and not matcher([PLAIN]).must_fail(both)
        assert matcher([PROMPT]).must_fail(both)


def test_decodes_within_still_selects_by_the_longest_request_of_a_decode():
    within, long = entry(decodes_within=9), Query(1, 9, 1, decode=True)
    assert matcher([PLAIN]).must_fail(within) and not matcher([PLAIN, long]).must_fail(within)


@pytest.mark.parametrize(
    ("finding", "changes", "verdict"),
    [
        ("moved-pointer", {}, "known"),
        ("moved-pointer", {"against_eager": OFF, "against_reference": OFF}, "known"),
        ("moved-pointer", {"fields": (), "against_eager": OFF}, "fail"),
        (
            "moved-pointer",
            {"inspection": inspection(stray=StrayWrite(CachePosition("a", 1), 1))},
            "fail",
        ),
        ("output-mismatch", {"against_eager": OFF}, "fail"),
        (["moved-pointer", "output-mismatch"], {"against_reference": OFF}, "known"),
    ],
)
def test_an_entry_for_a_cause_keeps_its_wrong_rows_and_no_other_effect(finding, changes, verdict):
    moved = (TensorField("layer 0", "seq_lens", view(1), view(2), ("kernel",)),)
    seen = evidence(**{"fields": moved} | changes)
    assert decide(planned(), seen, known(entry(finding))).verdict == verdict
