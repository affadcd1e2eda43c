"""The builders and captures of a vLLM, and what a run says of those that it has not had."""

import textwrap

import pytest
from msgspec.structs import replace

from cgcheck.core.survey import Environment
from cgcheck.planning.coverage import gap_of, listed, new_code
from cgcheck.planning.inventory import installed_vllm, read_inventory
from cgcheck.report.coverage import checked_code
from cgcheck.report.summary import notes
from cgcheck.results.run import EngineRecord, read_run, write_run
from tests.processes import CGCHECK, call
from tests.samples import case as a_case
from tests.samples import run as a_run

SOURCE = """
    import torch
    from vllm.base import AttentionMetadataBuilder as Base, OtherBuilder

    class Plain(Base[int]): ...
    class PromptBuilder(OtherBuilder): ...

    def wrap(backend):
        inner = backend.get_builder_cls()
        class Wrapper(inner): ...

    class Manager:
        def capture(self):
            def one():
                with torch.cuda.graph(self.graph): ...
            self.model.graph()

        def segment(self):
            self.graph.capture_begin()
"""
TRITON = "vllm.v1.attention.backends.triton_attn.TritonAttentionMetadataBuilder"
ENGINE = EngineRecord("ANY/llama/full", "ALWAYS", "FULL", 0.01, 0.03, builders=(TRITON,))


@pytest.fixture
def package(tmp_path, monkeypatch):
    monkeypatch.setenv("CGCHECK_CACHE", str(tmp_path / "cache"))
    (folder := tmp_path / "vllm/models/amd").mkdir(parents=True)
    (folder.parent / "__init__.py").write_text(textwrap.dedent(SOURCE))
    (folder / "own.py").write_text("class Own(x.Plain):\n    def get_builder_cls(): ...")
    (folder / "half_edited.py").write_text("class Broken(AttentionMetadataBuilder")
    (folder / ".#own.py").symlink_to("nowhere")
    return tmp_path / "vllm"


def test_builders_are_found_through_aliases_other_files_and_wrappers(package):
    builders, captures = read_inventory(package)
    inside = "Plain", "amd.own.Own", "wrap.<locals>.Wrapper"
    assert builders == tuple(f"vllm.models.{name}" for name in inside)
    inside = "capture.<locals>.one", "segment"
    assert captures == tuple(f"vllm.models.Manager.{name}" for name in inside)


def test_an_edit_is_seen_though_the_last_reading_is_kept(package):
    before = read_inventory(package)
    (package / "models/amd/own.py").unlink()
    (package / "models/amd/half_edited.py").write_text("class Mended(AttentionMetadataBuilder): 0")
    changed = set(before.builders) ^ set(read_inventory(package).builders)
    assert changed == {"vllm.models.amd.own.Own", "vllm.models.amd.half_edited.Mended"}


def test_a_new_builder_is_unchecked_in_each_summary_until_an_engine_has_had_it(package):
    new = new_code(read_inventory(package))
    assert "vllm.models.Plain" in new and "vllm.models.amd.own.Own" not in new
    run = a_run(a_case(), new_in_vllm=new, engines=[ENGINE])
    assert "models.Plain, models.Wrapper" in " ".join(notes(run))
    run = replace(run, engines=[replace(ENGINE, builders=("vllm.models.Plain",))])
    assert "new to cgcheck: models.Wrapper" in " ".join(notes(run))


@pytest.mark.parametrize("verdict", ["error", "unsupported"])
def test_an_engine_without_a_verdict_has_checked_nothing(verdict):
    assert not checked_code([a_run(a_case(verdict=verdict), engines=[ENGINE])])


def test_the_reasons_are_for_exactly_the_development_environment_s_vllm():
    """After a new release, give each new name a setup, and its place in cases/coverage.toml."""
    inventory = read_inventory(installed_vllm())
    assert not new_code(inventory) and set(listed()) <= {*inventory.builders, *inventory.captures}
    assert sum(gap_of(name, "9.0").due for name in inventory.builders) == 54


def test_coverage_names_the_engines_that_really_had_each_builder_and_graph(tmp_path, cgcheck):
    engines = "--engine=mm-prefix/FULL_AND_PIECEWISE", "--engine=chunked", "--engine=compiled"
    status, output = call(
        [*CGCHECK, "run", "--profile=nightly", *engines, "--batch=3q1s9"], tmp_path
    )
    assert status == 0 and "new to cgcheck" not in output, output
    checked = checked_code([read_run(tmp_path / "results/latest")])
    inventory = read_inventory(installed_vllm())
    assert set(checked) <= {*inventory.builders, *inventory.captures}
    setups = {n.rpartition(".")[2]: {e.split("/")[1] for e in of} for n, of in checked.items()}
    assert setups["ChunkedLocalAttentionBuilder"] == {"chunked"}
    assert (setups["__call__"], setups["capture"]) == ({"compiled"}, {"mm-prefix"})

    status, output = cgcheck("backends", "--coverage", tmp_path / "results/latest")
    assert status == 0 and "Checked: 2 of " in output and "is emulated" in output
    assert "yes: TRITON_ATTN/chunked/PIECEWISE (piecewise)\n    model_executor.layers" in output


def test_coverage_refuses_results_that_cannot_tell(tmp_path, cgcheck, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, output = cgcheck("backends", "--coverage")
    assert status == 0 and "Checked: 0 of" in output and "has no run" in output
    for name, engines in {"old": [], "A100": [ENGINE], "B200": [ENGINE]}.items():
        write_run(tmp_path / name, a_run(engines=engines, environment=Environment(name)))
    status, output = cgcheck("backends", "--coverage", "old")
    assert status == 2 and "names no metadata builder" in output
    status, output = cgcheck("backends", "--coverage", "A100", "B200")
    assert status == 2 and "one kind of GPU" in output
