"""A bug with a patch must prove that it is the cause, and none turns another vLLM red."""

import base64
import hashlib

import pytest

from cgcheck.core.evidence import EngineFailure, Evidence, RowError
from cgcheck.core.known import RequestFilter
from cgcheck.report.summary import notes
from cgcheck.results.verdict import decide
from tests.bugs.test_patches import FILE, diff, installed
from tests.samples import bug, evidence, known, planned, run

PATCH = diff(["a", "b", "c"], ["a", "B", "c"])
WRONG, HEALTHY = evidence(against_reference=(RowError(0, 8, 1.0),)), evidence()
PATCHED = bug("reference-mismatch", patch=PATCH)
RECORD = {"first": "0.35.0", "confirmed": "0.36.0", "seen_on": ("9.0",)}


@pytest.fixture
def judged(tmp_path):
    """Gives the case, and the text of the file in each run that it asked for."""

    def judge(seen, with_patches, *bugs, source="abc"):
        asked, answers = [], iter(with_patches)

        def run_patched(sources):
            asked.append(dict(sources)[FILE].replace("\n", ""))
            return next(answers)

        bugs = known(*bugs, package=installed(tmp_path, list(source)))
        return decide(planned(), seen, bugs, run_patched=run_patched), asked

    return judge


def outcomes(case):
    return case.verdict, *(met.outcome for met in case.bugs)


def test_a_case_that_passes_with_the_patch_is_proved_and_keeps_its_own_findings(judged):
    case, asked = judged(WRONG, [HEALTHY], PATCHED)
    assert (outcomes(case), asked) == (("known", "proved"), ["aBc"])
    assert [finding.kind for finding in case.findings] == ["reference-mismatch"]


@pytest.mark.parametrize(
    ("finding", "exception", "outcome"),
    [
        ("crash: *no attribute 'flag'*", "AttributeError", ("known", "proved")),
        ("crash: *no attribute 'flag'*", "", ("error",)),
        ("crash: *no attribute 'other'*", "AttributeError", ("error",)),
        ("crash: *", "AttributeError", ("error",)),
        ("crash", "AttributeError", ("error",)),
    ],
)
def test_a_model_that_raises_as_it_loads_is_known_only_if_a_record_quotes_that(
    judged, finding, exception, outcome
):
    """Without `exception`, the machine or cgcheck itself is the cause."""
    cause = "AttributeError: 'Model' object has no attribute 'flag'"
    failure = EngineFailure("error", "loading the model", cause, exception=exception)
    case, _ = judged(Evidence(failure=failure), [HEALTHY], bug(finding, patch=PATCH))
    assert outcomes(case) == outcome


def test_a_proof_does_not_need_the_recorded_requests(judged):
    narrow = bug("reference-mismatch", patch=PATCH, request=RequestFilter(number=1))
    assert outcomes(judged(WRONG, [HEALTHY], narrow)[0]) == ("known", "proved")


@pytest.mark.parametrize(
    "again", [WRONG, Evidence(failure=EngineFailure("crash", "warming up", "killed by SIGSEGV"))]
)
def test_a_case_that_still_fails_with_the_patch_has_a_second_bug(judged, again):
    case, _ = judged(WRONG, [again], PATCHED)
    assert outcomes(case) == ("fail", "partly") and "there is a second bug" in case.reason


def test_a_finding_of_a_kind_that_the_bug_never_gives_fails_without_a_rerun(judged):
    case, asked = judged(evidence(against_eager=(RowError(0, 8, 1.0),)), [], PATCHED)
    assert (outcomes(case), asked) == (("fail", "set off"), [])


def test_a_patched_run_that_lacks_a_check_proves_nothing(judged):
    assert judged(WRONG, [evidence(inspection=None)], PATCHED)[0].verdict == "error"


def test_the_signature_decides_where_the_patch_finds_no_place(judged):
    case, asked = judged(WRONG, [], PATCHED, source="axc")
    assert (outcomes(case), asked) == (("known", "signature"), [])


@pytest.mark.parametrize(
    "failure",
    [
        EngineFailure("crash", "a step", "NameError: x", exception="NameError: x"),
        EngineFailure("error", "loading the model", "out of memory"),
    ],
)
def test_it_also_decides_where_the_patched_engine_cannot_run(judged, failure):
    assert outcomes(judged(WRONG, [Evidence(failure=failure)], PATCHED)[0]) == (
        "known",
        "signature",
    )


def test_a_bug_whose_patch_vllm_already_has_excuses_nothing(judged):
    assert judged(WRONG, [], PATCHED, source="aBc")[0].verdict == "fail"


def test_bugs_behind_a_crash_are_found_one_patch_after_another(judged):
    crash = Evidence(failure=EngineFailure("crash", "warming up", "AssertionError"))
    start = bug("crash: Assertion*", name="start", patch=diff(list("xyz"), list("xYz")))
    both = evidence(
        against_reference=WRONG.steps[0].against_reference, against_eager=(RowError(0, 8, 1),)
    )
    last = evidence(against_eager=(RowError(0, 8, 1),))
    bugs = start, PATCHED, bug("output-mismatch", name="graph")
    case, asked = judged(crash, [both, last], *bugs, source="abcxyz")
    assert asked == ["abcxYz", "aBcxYz"]
    assert outcomes(case) == ("known", "proved", "proved", "signature")


@pytest.fixture
def release(tmp_path):
    """vLLM's folder, with the record that pip keeps of a wheel."""
    package = installed(tmp_path, ["a"])
    digest = base64.urlsafe_b64encode(hashlib.sha256(b"a").digest()).decode().rstrip("=")
    (info := tmp_path / "vllm-0.36.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: vllm\nVersion: 0.36.0\n")
    (info / "RECORD").write_text(f"{FILE},sha256={digest},1\n")
    return package


@pytest.mark.parametrize(
    ("stack", "text", "expected"),
    [
        ({"vllm": "0.36.0"}, "a", ("fail", "unexpected pass")),
        ({"vllm": "0.35.0"}, "a", ("fail", "unexpected pass")),
        ({"vllm": "0.36.0"}, "b", ("pass", "seems fixed")),
        ({"vllm": "0.37.0"}, "a", ("pass", "seems fixed")),
        ({"vllm": "0.36.0+mine"}, "a", ("pass", "seems fixed")),
        ({"vllm": "0.1.dev5+g123"}, "a", ("pass", "seems fixed")),
        ({"vllm": "0.36.0", "plugins": "mine 1.0"}, "a", ("pass", "seems fixed")),
        ({"vllm": "0.36.0", "capability": "10.0"}, "a", ("pass",)),
        ({"vllm": "0.34.0"}, "a", ("pass",)),
    ],
)
def test_a_pass_is_unexpected_only_on_the_vllm_that_a_record_vouches_for(
    release, stack, text, expected
):
    (release.parent / FILE).write_text(text)
    bugs = known(bug("reference-mismatch", **RECORD), package=release, **stack)
    case = decide(planned(), HEALTHY, bugs)
    assert outcomes(case) == expected
    said = "The known bug mine seems fixed in this vLLM." in notes(run(case))
    assert said == ("seems fixed" in expected)
    assert decide(planned(), WRONG, bugs).verdict == "known"


def test_a_bug_that_comes_back_after_its_fix_fails_and_is_named():
    record = bug("reference-mismatch", **RECORD, fixed="0.37.0")
    assert decide(planned(), WRONG, known(record, vllm="0.37.0.dev3")).verdict == "known"
    case = decide(planned(), WRONG, known(record, vllm="0.37.0"))
    assert case.verdict == "fail" and "was fixed in vLLM 0.37.0" in case.reason
