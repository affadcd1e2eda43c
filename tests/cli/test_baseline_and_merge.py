"""Baselines and merged shards, through the command."""

import pytest
from msgspec.structs import replace

from cgcheck.core.survey import Environment
from cgcheck.planning.selection import Selection, Shard
from cgcheck.results.run import read_run
from tests.samples import MOVED, case, run, saved


@pytest.fixture
def latest(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda result: saved(tmp_path / "results/latest", result)


def test_without_a_run_the_report_says_what_to_do(cgcheck, latest):
    status, text = cgcheck("report")
    assert status == 2 and "make check" in text


def test_without_a_baseline_the_run_is_shown_by_itself(cgcheck, latest):
    latest(run(case("a"), case("b", "fail")))
    status, text = cgcheck("report")
    assert status == 1 and "no baseline" in text and "moved-pointer" in text


def test_a_baseline_leaves_the_logs_of_its_machine_with_the_run(cgcheck, latest, tmp_path):
    logged = replace(MOVED, log='  File "/home/me/vllm/v1/core.py", line 3')
    failed = case("b", "fail", findings=(logged,), log="/home/me/b.log", dump="/home/me/b.pt")
    folder = latest(run(case("a"), failed))
    assert cgcheck("baseline")[0] == 0
    baseline = read_run(tmp_path / "results/baselines/nvidia-h100")
    assert baseline == run(case("a"), case("b", "fail"))
    assert failed in read_run(folder).cases
    assert cgcheck("report")[1].startswith("cgcheck: No change")


def test_a_run_is_compared_with_the_baseline_of_its_own_device(cgcheck, latest):
    for device, name in [("NVIDIA H100", "a"), ("NVIDIA H200", "b"), ("emulated", "c")]:
        latest(run(case(name), device=device))
        assert cgcheck("baseline")[0] == 0
    latest(run(case("b"), device="NVIDIA H200"))
    assert cgcheck("report")[1].startswith("cgcheck: No change")
    latest(run(case("a"), device="NVIDIA B200"))
    assert "devices differ" in cgcheck("report")[1]


@pytest.mark.parametrize(
    ("result", "cause"),
    [
        (run(case("a"), incomplete="interrupted"), "incomplete"),
        (run(case("a", "error")), "errors"),
        (run(), "it has 0 cases"),
        (run(case("a", "fail"), case("b", "known")), "none passes"),
        (run(case("a", "unsupported")), "no case could run"),
        (run(case("a"), selection=Selection(only=("a",))), "covers other cases"),
        (run(case("a"), selection=Selection(shard=Shard(0, 2))), "cgcheck merge"),
    ],
)
def test_a_run_that_would_weaken_the_baseline_is_refused(cgcheck, latest, tmp_path, result, cause):
    whole = run(case("a"), case("b"))
    latest(whole)
    cgcheck("baseline")
    latest(result)
    status, text = cgcheck("baseline")
    assert status == 2 and cause in text
    assert read_run(tmp_path / "results/baselines/nvidia-h100") == whole


def test_a_report_does_not_overwrite_the_results(cgcheck, latest):
    folder = latest(run(case()))
    assert cgcheck("report", "--html", folder / "results.json")[0] == 2
    assert read_run(folder).cases


def shard(number, count=2, name=None, modes=(), **changes):
    selection = Selection(modes=modes, shard=Shard(number, count))
    return run(case(name or f"s{number}"), selection=selection, **changes)


@pytest.fixture
def merge(cgcheck, tmp_path):
    def call(*parts):
        folders = [saved(tmp_path / str(n), part) for n, part in enumerate(parts)]
        return cgcheck("merge", "-o", tmp_path / "all", *folders)

    return call


@pytest.mark.parametrize(
    ("parts", "cause"),
    [
        ([shard(0)], "shard 1 of 2 is missing"),
        ([shard(0), shard(1), shard(1)], "shard 1 is repeated"),
        ([shard(0), shard(1, 3)], "one of 3 shards"),
        ([shard(0), run(case())], "not a shard"),
        ([shard(0), shard(1, name="s0")], "in 2 parts"),
        ([shard(0), shard(1, modes=("full",))], "different options"),
        ([shard(0), shard(1, environment=Environment("NVIDIA H100"))], "vllm: 0.35.0 -> unknown"),
    ],
)
def test_parts_that_are_not_one_run_are_refused(merge, tmp_path, parts, cause):
    status, text = merge(*parts)
    assert status == 2 and cause in text and not (tmp_path / "all").exists()


def test_an_incomplete_shard_makes_the_merged_run_incomplete(merge, cgcheck, tmp_path):
    assert merge(shard(0), shard(1, incomplete="interrupted"))[0] == 3
    assert cgcheck("report", tmp_path / "all", tmp_path / "all")[0] == 3


def test_each_profile_has_a_baseline_of_its_own(tmp_path, cgcheck):
    gate = saved(tmp_path / "gate", run(case("a")))
    more = run(case("a"), case("b"), selection=Selection(profile="nightly"))
    nightly, baselines = saved(tmp_path / "nightly", more), ("--baselines", tmp_path / "accepted")
    for folder in (gate, nightly):
        assert cgcheck("baseline", folder, *baselines)[0] == 0
    for folder in (gate, nightly):
        assert cgcheck("report", folder, *baselines)[1].startswith("cgcheck: No change")
    assert cgcheck("report", nightly, gate)[0] == 0


def test_a_baseline_with_failures_comes_with_a_warning(cgcheck, latest):
    latest(run(case("a"), case("b", "fail")))
    status, text = cgcheck("baseline")
    assert status == 0 and "its 1 failure for no regression" in text


@pytest.mark.parametrize(
    ("name", "cause"), [("absent", "is not a folder"), ("results/latest", "holds no")]
)
def test_a_mistyped_folder_of_baselines_is_refused(cgcheck, latest, name, cause):
    status, text = cgcheck("report", latest(run(case())), "--baselines", name)
    assert status == 2 and f"--baselines {name} {cause}" in text


def test_one_shard_passes_against_the_same_shard_and_not_against_the_whole(cgcheck, tmp_path):
    part = saved(
        tmp_path / "part", replace(shard(0), selection=Selection(shard=Shard(0, 2, ("a",))))
    )
    status, text = cgcheck("report", saved(tmp_path / "whole", run(case("s0"), case("s1"))), part)
    assert status == 3 and "only shard 0 of 2; join them with `cgcheck merge`" in text
    assert cgcheck("report", part, part)[0] == 0


def test_merged_shards_in_which_no_case_ran_are_no_pass(merge, cgcheck, latest, tmp_path):
    parts = [replace(shard(n), cases=[case(f"s{n}", "unsupported")]) for n in range(2)]
    status, text = merge(*parts)
    assert status == 3 and "no case could run" in text
    status, text = cgcheck("report", saved(tmp_path / "older", run(*parts[0].cases)))
    assert status == 3 and "no case could run" in text


def test_nor_is_a_backend_of_only_known_failures_though_one_alone_is(cgcheck, latest, tmp_path):
    whole = run(case("a", "known", error=1.0), case(backend="OTHER"), declared={"ANY": ("ALWAYS",)})
    status, text = cgcheck("report", saved(tmp_path / "whole", whole))
    assert status == 3 and "ANY has no passing case" in text
    repeated = replace(whole, selection=Selection(only=("a",)))
    assert cgcheck("report", saved(tmp_path / "one", repeated))[0] == 0
