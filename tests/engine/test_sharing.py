"""What the engines of one run share, and the order in which they start."""

import itertools
import shutil
import sys

import numpy
import pytest

from cgcheck.core.spec import EngineSpec
from cgcheck.planning.cases import running_engines
from cgcheck.planning.costs import read_costs, remember_costs
from cgcheck.planning.planned_case import PlannedCase
from cgcheck.scenarios.scenario import short_form
from cgcheck.session.dealing import groups, slowest_first
from tests.engines import kinds
from tests.processes import environment, finish
from tests.processes import start as start_process
from tests.samples import engine

BUILD = """
import os, sys, time, pathlib, triton, triton.language as tl
from triton.backends.compiler import GPUTarget
from cgcheck.engine.build_locks import lock_builds

@triton.jit
def fill(pointer):
    tl.store(pointer + tl.arange(0, 64), 1.0)

lock_builds(pathlib.Path.cwd())
triton.knobs.compilation.listener = lambda cache_hit, **_: print("found" if cache_hit else "built")
triton.runtime.cache.triton_key()
pathlib.Path(f"{os.getpid()}.ready").touch()
while len(list(pathlib.Path.cwd().glob("*.ready"))) < 3:
    time.sleep(0.005)
source = triton.compiler.ASTSource(fill, {"pointer": "*fp32"})
triton.compiler.compile(source, target=GPUTarget("cuda", 90, 32))
"""


def test_a_kernel_that_three_processes_want_at_once_is_built_once(tmp_path):
    (tmp_path / "build.py").write_text(BUILD)
    env = environment(TRITON_CACHE_DIR=str(tmp_path / "cache"))
    processes = [start_process([sys.executable, "build.py"], tmp_path, env) for _ in range(3)]
    endings = [finish(process)[1].split()[-1] for process in processes]
    assert sorted(endings) == ["built", "found", "found"]


def test_only_an_engine_that_agrees_with_the_reference_hands_its_rows_on(start, launcher):
    reference_cache = launcher[0] / "references"
    faulty = start("scale-off-by-a-tenth", "NONE", shares=True)("q1s20_q3")
    assert faulty.verdict == "fail" and not list(reference_cache.iterdir())
    healthy = start("", "NONE", shares=True)
    computed = healthy("q1s20_q3")
    assert healthy("q1s20_q3") == computed and computed.verdict == "pass"
    (file,) = reference_cache.iterdir()
    rows = numpy.load(file)
    with file.open("wb") as affected:
        numpy.save(affected, -rows)
    assert kinds(healthy("q1s20_q3")) == ["reference-mismatch"]
    assert healthy("q1s20_q4").verdict == "pass"
    shutil.rmtree(reference_cache)


def order(seconds):
    sizes = {("A", "NONE"): 5, ("A", "FULL"): 9, ("B", "NONE"): 1, ("B", "FULL"): 2}
    cases = [
        PlannedCase(EngineSpec(backend, engine().setup, graphs), short_form(None, [f"q{n}"]), None)
        for (backend, graphs), count in sizes.items()
        for n in range(1, count + 1)
    ]
    ordered = slowest_first(cases, seconds)
    for name in running_engines(cases):
        assert [c for c in ordered if c.engine.id == name] == [
            c for c in cases if c.engine.id == name
        ]
    return [name.replace("/llama", "") for name in running_engines(ordered)]


@pytest.mark.parametrize(
    ("workers", "seconds_of_c", "sizes"),
    [
        (3, 1, {"A": [100], "B": [60], "C": [10]}),
        (5, 1, {"A": [50, 50], "B": [30, 30], "C": [10]}),
        (64, 1, {"A": [25, 25, 25, 25], "B": [30, 30], "C": [10]}),
        # Nothing ends before C does, which has too few cases to share.
        (64, 7, {"A": [50, 50], "B": [60], "C": [10]}),
    ],
)
def test_spare_workers_share_the_slowest_engines_in_runs_of_cases(workers, seconds_of_c, sizes):
    cases = [
        PlannedCase(EngineSpec(backend, engine().setup, "NONE"), short_form(None, [f"q{n}"]), None)
        for backend, parts in sizes.items()
        for n in range(1, sum(parts) + 1)
    ]
    dealt = groups(cases, {"C/llama/NONE": seconds_of_c}, workers)
    runs = [len(list(run)) for _, run in itertools.groupby(dealt[case.id] for case in cases)]
    assert runs == [size for parts in sizes.values() for size in parts]


def test_without_timings_each_backend_gets_an_engine_before_any_gets_two():
    assert order({}) == ["A/FULL", "B/FULL", "A/NONE", "B/NONE"]


def test_with_timings_a_new_engine_comes_first_and_then_the_slowest():
    seconds = {"A/llama/FULL": 1.0, "A/llama/NONE": 2.0, "B/llama/NONE": 30.0}
    assert order(seconds) == ["B/FULL", "B/NONE", "A/NONE", "A/FULL"]


def test_timings_add_up_by_device_and_a_spoilt_file_is_started_over(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    remember_costs("durations", "H200", {"a": 1.0, "b": 2.0})
    remember_costs("durations", "H200", {"b": 3.0})
    assert read_costs("durations") == {"H200": {"a": 1.0, "b": 3.0}}
    (tmp_path / "cgcheck/durations.json").write_text('{"H200": {"a": "slo')
    remember_costs("durations", "H100", {"a": 4.0})
    assert read_costs("durations") == {"H100": {"a": 4.0}}
