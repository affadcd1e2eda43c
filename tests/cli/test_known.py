"""`cgcheck known`, and what an entry covers."""

import pytest
from harness.results.known import unexcused
from msgspec.structs import replace

from harness.core.evidence import Evidence
from harness.core.finding import Finding
from harness.core.known import KnownFailure, read_known
from harness.core.step import StepId
from harness.results.run import write_run
from tests.samples import case, planned, run


def at(kind, number=1, **more):
    return Finding(kind, 'It "moves".\n', at=StepId(number, 2), **more)


def entries(cgcheck, folder, cases, *given):
    write_run(folder, run(*cases))
    status, output = cgcheck("known", folder, *given)
    assert status == 0, output
    (folder / "known.toml").write_text(output)
    return read_known(folder / "known.toml")


def failing(name, **changes):
    findings = at("stale-contents"), at("padding-leak"), at("reference-mismatch", 2)
    return replace(case(name, "fail", **changes), findings=findings)


def test_one_case_gets_its_engine_its_scenario_and_only_its_cause(cgcheck, tmp_path):
    (entry,) = entries(cgcheck, tmp_path, [failing("one"), failing("two")], "TWO")
    assert (entry.scenario, entry.finding, entry.link) == ("two", "padding-leak", "")
    assert entry.engine == failing("two").engine.partition("/")[2]


def test_failures_share_an_entry_only_if_it_matches_no_other_case(cgcheck, tmp_path):
    failures = [failing(name, padded=True) for name in ("one", "two")]
    (entry,) = entries(cgcheck, tmp_path, [*failures, case("three", padded=False)])
    assert entry.padded and entry.scenario is None
    apart = entries(cgcheck, tmp_path, [*failures, case("three", padded=True)])
    assert [entry.scenario for entry in apart] == ["one", "two"]


@pytest.mark.parametrize(
    ("given", "cause"), [([], "no case of these"), (["x"], "names 0"), ([case("a").id], "is pass")]
)
def test_what_has_not_failed_gets_no_entry(cgcheck, tmp_path, given, cause):
    write_run(tmp_path, run(case("a")))
    status, output = cgcheck("known", tmp_path, *given)
    assert status == 2 and cause in output


@pytest.mark.parametrize(
    ("faults", "left"),
    [
        ([at("moved-pointer"), at("output-mismatch"), at("crash", 2)], []),
        ([at("moved-pointer", 2), at("output-mismatch")], ["output-mismatch"]),
        ([at("output-mismatch")], ["output-mismatch"]),
        ([at("moved-pointer", hazard=True), at("output-mismatch")], ["output-mismatch"]),
        (
            [at("moved-pointer"), at("wrong-mode"), at("changed-layout")],
            ["wrong-mode", "changed-layout"],
        ),
    ],
)
def test_an_entry_covers_what_follows_from_a_cause_that_the_case_has(faults, left):
    entry = KnownFailure("any", "moved-pointer", "Why.", vllm=">=0")
    assert [f.kind for f in unexcused([entry], faults, planned(), Evidence())] == left
