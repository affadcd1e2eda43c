import pytest
from msgspec.structs import replace

from cgcheck.core.evidence import SETTING_UP, TOO_NOISY, EngineFailure, Evidence
from cgcheck.core.features import explored_features
from cgcheck.core.spec import EngineSpec
from cgcheck.explore.pair_record import Refusal
from cgcheck.explore.pairs import GRAPHS, base_of
from cgcheck.explore.refusals import NOT_COMPILED, for_the_same_model, why_turned_down
from tests.engines import SETUPS
from tests.samples import FACTS


@pytest.mark.parametrize(
    ("during", "exception", "package", "line", "refused"),
    [
        (SETTING_UP, "ValueError: it needs 64-token blocks", "vllm", "raise ValueError(", True),
        (SETTING_UP, "AssertionError: it lacks PCP", "vllm", "assert supports_pcp(), (", True),
        (SETTING_UP, "AssertionError: no fp8 output", "flashinfer", "assert dtype, (", False),
        (SETTING_UP, "AssertionError", "vllm", "assert size == 64", False),
        (SETTING_UP, "ValueError: too many values to unpack", "vllm", "a, b = shape", False),
        ("capturing graphs", "AssertionError: it only supports causal", "vllm", "assert c", True),
        ("warming up", "AssertionError: 8 is not divisible by 16", "vllm", "assert d, (", True),
        ("warming up", "AssertionError: no fp8; enable --its-option", "vllm", "assert fp8", True),
        ("warming up", "AssertionError: it is locked", "vllm", "raise AssertionError(", False),
    ],
)
def test_a_limit_that_vllm_states_at_the_setup_turns_additions_down(
    during, exception, package, line, refused
):
    cause = f"{exception}. It came from {package}/worker.py:4, in check: {line}"
    failure = EngineFailure("crash", f"{during}, on ranks 0 and 1", cause, exception=exception)
    assert why_turned_down(Evidence(failure=failure), ["tp2"]) == cause * refused
    assert not why_turned_down(Evidence(failure=failure), [])


def test_so_do_too_much_noise_and_an_ignored_compiler_but_no_other_error():
    for cause, refused in ((f"rounding, {TOO_NOISY}", True), ("out of memory", False)):
        seen = Evidence(failure=EngineFailure("error", "a solo step", cause))
        assert why_turned_down(seen, ["int4"]) == cause * refused
    uncompiled = Evidence(replace(FACTS, has_pieces=False))
    assert why_turned_down(uncompiled, ["inductor"]) == NOT_COMPILED
    assert not why_turned_down(uncompiled, ["tp2"]) + why_turned_down(Evidence(FACTS), ["inductor"])


def test_a_refusal_holds_for_the_same_model_and_cache_on_the_same_backend():
    def base(name, backend="TRITON_ATTN"):
        return base_of(EngineSpec(backend, SETUPS[name], "NONE"), GRAPHS, explored_features(False))

    bases = [*map(base, ("served", "sleep", "int8", "tp2", "experts")), base("sleep", "OTHER")]

    def spread(*added, why="no"):
        found = for_the_same_model(Refusal(bases[0].id, added, why), bases[0], bases)
        return {" ".join([each.base.removeprefix("TRITON_ATTN/"), *each.added]) for each in found}

    assert spread("eagle3") == {"served eagle3", "sleep eagle3"}
    assert spread("eagle3", "FULL") == {"served eagle3 FULL"} and spread() == {"served"}
    assert "sleep inductor" in spread("compiled", why=NOT_COMPILED)
