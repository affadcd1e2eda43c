"""`cgcheck known` writes the narrowest entries that let a run's failures through."""

import pytest
from msgspec.structs import replace

from cgcheck.core.evidence import (
    CachePosition,
    EngineFailure,
    Evidence,
    RowError,
    StrayWrite,
    TensorField,
)
from cgcheck.results.known_files import read_known
from cgcheck.results.run import write_run
from cgcheck.results.verdict import decide
from tests.samples import bug, case, evidence, inspection, known, planned, run, view


def entries(cgcheck, folder, cases, *given):
    write_run(folder, run(*cases))
    status, output = cgcheck("known", folder, *given)
    assert status == 0, output
    (folder / "known.toml").write_text(output)
    return read_known(folder / "known.toml")


def moved(*names, **changes):
    fields = tuple(TensorField("layer 0", name, view(1), view(2), ("kernel",)) for name in names)
    return evidence(fields=fields, against_eager=(RowError(0, 8, 1),), **changes)


def wrong(*requests):
    return evidence(against_reference=tuple(RowError(request, 8, 1) for request in requests))


def dying(cause):
    return Evidence(failure=EngineFailure("crash", "warming up", cause))


STRAY = inspection(stray=StrayWrite(CachePosition("layer 0", 3), 1))


@pytest.mark.parametrize(
    ("first", "alike", "others"),
    [
        (
            moved("seq_lens"),
            moved("seq_lens"),
            [moved("seq_lens", "block_table"), moved("seq_lens", inspection=STRAY), moved()],
        ),
        (wrong(0, 2), wrong(2), [wrong(0, 1, 2)]),
        (
            dying('ValueError: "a" (3) is not "b" (4), at x.py:12'),
            dying('ValueError: "a" (15) is not "b" (16), at x.py:99'),
            [dying("the process was killed by SIGSEGV")],
        ),
    ],
)
def test_an_entry_lets_its_failure_through_and_no_second_one(
    cgcheck, tmp_path, first, alike, others
):
    bugs = known(*entries(cgcheck, tmp_path, [decide(planned(), first)]))
    verdicts = [decide(planned(), seen, bugs).verdict for seen in (first, alike, *others)]
    assert verdicts == ["known", "known", *["fail"] * len(others)]


def test_one_case_gets_its_engine_and_its_scenario(cgcheck, tmp_path):
    (entry,) = entries(cgcheck, tmp_path, [case("one", "fail"), case("two", "fail")], "TWO")
    (trigger,) = entry.triggers
    assert (trigger.engine, trigger.scenario, entry.link) == ("llama/full", "two", "")


def test_failures_share_an_entry_only_if_it_matches_no_other_case(cgcheck, tmp_path):
    failures = [case(name, "fail", padded=True) for name in ("one", "two")]
    (entry,) = entries(cgcheck, tmp_path, [*failures, case("three", padded=False)])
    assert entry.triggers[0].padded and entry.triggers[0].scenario is None
    apart = entries(cgcheck, tmp_path, [*failures, case("three", padded=True)])
    assert [entry.triggers[0].scenario for entry in apart] == ["one", "two"]


@pytest.mark.parametrize("old", [bug("moved-pointer: *", vllm="<0.30"), bug("moved-pointer: *")])
def test_the_reason_and_the_link_of_an_entry_that_no_longer_suffices_are_kept(
    cgcheck, tmp_path, old
):
    old = replace(old, link="https://example.org/1")
    (entry,) = entries(cgcheck, tmp_path, [decide(planned(), moved("seq_lens"), known(old))])
    assert (entry.reason, entry.link, entry.vllm) == (old.reason, old.link, "==0.35.0")


@pytest.mark.parametrize(
    ("given", "cause"), [([], "no case of these"), (["x"], "names 0"), ([case("a").id], "is pass")]
)
def test_what_has_not_failed_gets_no_entry(cgcheck, tmp_path, given, cause):
    write_run(tmp_path, run(case("a")))
    status, output = cgcheck("known", tmp_path, *given)
    assert status == 2 and cause in output
