"""Telling a known bug from a new one in generated scenarios."""

import pytest
from msgspec.structs import replace

from harness.core.evidence import Evidence
from harness.core.finding import Finding
from harness.core.known import KnownFailure, Trigger
from harness.core.step import Query, Step, StepId
from harness.results.known import affected, explains, matches
from tests.samples import planned, step

ACCEPTS = Query(0, 1, 3, decode=True, rejected=1)
REJECTS = Query(0, 1, 3, decode=True, rejected=2)
PLAIN = Query(0, 3, 1, decode=True)
PROMPT = Query(1, 0, 4, decode=False)
BOTH = Trigger((2, 4), drafts_end=True)
ENTRY = KnownFailure(
    "any", "reference-mismatch", "Why.", "https://example.org/1", ">=0", scenario="gate"
)


def launched(*batches):
    return [
        step(id=StepId(n + 1, len(batches)), step=Step(tuple(batch)))
        for n, batch in enumerate(batches)
    ]


@pytest.mark.parametrize(
    ("trigger", "batches", "count"),
    [
        (BOTH, [[ACCEPTS], [PLAIN, PROMPT], [PLAIN]], 2),
        (BOTH, [[ACCEPTS], [], [PROMPT], [PLAIN, PROMPT]], 1),
        (BOTH, [[REJECTS], [PLAIN, PROMPT]], 0),
        (BOTH, [[ACCEPTS], [PLAIN], [PLAIN, PROMPT]], 0),
        (BOTH, [[ACCEPTS], [ACCEPTS, PROMPT]], 0),
        (BOTH, [[ACCEPTS], [PLAIN, replace(PROMPT, count=5)]], 0),
        (Trigger((3, 4)), [[ACCEPTS], [PROMPT]], 1),
        (Trigger(drafts_end=True), [[PLAIN], [ACCEPTS], [PLAIN]], 1),
    ],
)
def test_steps_are_affected_from_the_first_that_has_all_of_the_trigger(trigger, batches, count):
    steps = launched(*batches)
    assert list(affected(trigger, steps)) == steps[len(steps) - count :]


def test_a_drafter_s_pass_sets_nothing_off():
    steps = [replace(seen, id=StepId(1, role="first draft")) for seen in launched([PROMPT])]
    assert not affected(Trigger((1, 9)), steps)


def test_a_trigger_explains_its_kind_of_finding_on_its_backend_and_none_from_before_it():
    steps, entry = launched([ACCEPTS], [PLAIN, PROMPT], [PLAIN]), replace(ENTRY, trigger=BOTH)

    def explained(entry, kind="reference-mismatch"):
        findings = (Finding(kind, "Wrong.", at=seen.id) for seen in steps)
        return [explains(entry, finding, planned(), Evidence(steps=steps)) for finding in findings]

    assert explained(entry) == [False, True, True]
    assert not any(explained(entry, "stray-write"))
    assert not any(explained(replace(entry, backend="other")))
    assert not any(explained(ENTRY)) and all(explained(replace(ENTRY, scenario=None)))


def test_a_trigger_has_no_say_in_a_run():
    assert not matches(replace(ENTRY, trigger=Trigger((1, 99))), planned("q4"))
