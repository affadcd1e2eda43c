"""`cgcheck warm`, and the one folder of all caches."""

from cgcheck.core.caches import VARIABLES, cache_folder
from cgcheck.process.variables import engine_variables
from tests.processes import CGCHECK, call, environment


def test_it_fills_the_folder_whatever_the_verdict_and_keeps_no_results(tmp_path):
    case = "--engine=TRITON_ATTN/llama/FULL", "--batch=3q1s9", "--engine-arg=capture_sizes=[4]"
    status, output = call(
        [*CGCHECK, "warm", "my caches", *case], tmp_path, environment("cloned-seq-lens")
    )
    assert status == 0 and "1 failed" in output, output
    assert f"CGCHECK_CACHE='{tmp_path}/my caches'" in output
    assert [path.name for path in tmp_path.iterdir()] == ["my caches"]
    assert any(tmp_path.glob("my caches/cgcheck/models/llama-*/*.safetensors"))


def test_bad_input_is_refused_before_vllm_starts(tmp_path):
    (tmp_path / "file").touch()
    for arguments, cause in (["file"], "not a folder"), (["new", "--mode=slow"], "unknown mode"):
        status, output = call([*CGCHECK, "warm", *arguments], tmp_path)
        assert status == 2 and cause in output and "importing vLLM" not in output


def test_one_variable_moves_every_cache_that_the_user_has_not_placed(monkeypatch, tmp_path):
    for name in VARIABLES:
        monkeypatch.delenv(name, raising=False)
    assert not set(VARIABLES) & set(engine_variables())
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("CGCHECK_CACHE", "~/all")
    monkeypatch.setenv("TRITON_CACHE_DIR", "/mine")
    variables = engine_variables()
    assert (variables["TRITON_CACHE_DIR"], cache_folder()) == ("/mine", tmp_path / "all/cgcheck")
    assert variables["FLASHINFER_WORKSPACE_BASE"] == f"{tmp_path}/all/flashinfer"
