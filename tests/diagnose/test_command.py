"""`cgcheck diagnose` as a user runs it, emulated."""

import json
import re
import shlex
import signal

import pytest

from cgcheck.results.run import read_run
from cgcheck.scenarios.file import read_scenarios
from tests.processes import CGCHECK, call, environment, finish, marked, start

MODEL = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": 512,
    "intermediate_size": 1024,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "vocab_size": 1000,
    "max_position_embeddings": 64,
}
ONE_RANK = [
    "--hf-overrides",
    '{"num_attention_heads": 2, "num_key_value_heads": 1, "hidden_size": 128}',
]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "tiny").mkdir()
    (tmp_path / "tiny/config.json").write_text(json.dumps(MODEL))
    return tmp_path


def diagnose(*flags, options=("--minutes=0", "--batch=3q1s5")):
    return [*CGCHECK, "diagnose", "--results=out", *options, "--", "vllm", "serve", *flags]


def test_a_failing_line_comes_back_with_the_cheapest_change_that_passes(folder):
    (folder / "serve.yaml").write_text("max-num-seqs: 4\ncompilation-config:\n  mode: 0\n")
    line = ["tiny", "--config", "serve.yaml", *ONE_RANK]
    line += ["--attention-config.backend", "TRITON_ATTN"]
    variables = environment("cloned-seq-lens", VLLM_USE_BREAKABLE_CUDAGRAPH="1")
    status, output = call(diagnose(*line), folder, variables)
    assert status == 1 and "moved-pointer: seq_lens" in output, output
    passing = shlex.split(output.partition("This line passes:\n")[2].splitlines()[0])
    assert passing[:-1] == ["vllm", "serve", *line, "--compilation-config"]
    assert json.loads(passing[-1]) == {"mode": 0, "cudagraph_mode": "PIECEWISE"}
    assert [each.text for each in read_scenarios(folder / "out/failing.toml")] == ["3q1s5"]
    status, report = call([*CGCHECK, "report", "out"], folder)
    assert status == 1
    assert "all 2 cases pass, and the twin replayed PIECEWISE graphs in" in " ".join(report.split())

    before = (folder / "out/failing.toml").read_text()
    options = "--minutes=0", "--scenarios=out/failing.toml"
    status, output = call(diagnose(*line, "--enforce-eager", options=options), folder)
    assert status == 0 and "The twin replayed no CUDA graph." in read_run(folder / "out").advice[0]
    assert (folder / "out/failing.toml").read_text() == before


def test_a_healthy_line_with_many_ranks_is_explored_and_lacks_only_its_remote_connector(
    folder,
):
    line = [
        "tiny",
        "-tp",
        "4",
        "-pp",
        "2",
        "--max-num-seqs=4",
        "-cc.mode=0",
        "--kv-offloading-size=1",
        "--kv-offloading-backend=lmcache",
    ]
    options = "--minutes=0.02", "--seed=1", "--batch=3q1s5"
    status, output = call(diagnose(*line, options=options), folder)
    assert status == 3, output
    run = read_run(folder / "out")
    assert "2 ranks with the heads of 4 ranks each" in run.shrunk
    assert any(gap.startswith("--kv-offloading-size, as") for gap in run.not_checked)
    assert run.advice[0].startswith("No verdict: your line has --kv-offloading-size, and")
    assert run.incomplete and run.count().keys() == {"pass"}
    assert sorted(engine.ranks for engine in run.engines) == [1, 1, 4]
    assert any("/explored-" in case.id for case in run.cases)


@pytest.mark.parametrize(
    ("fault", "batch", "status", "verdict"),
    [
        ("", "q1s34", 0, "No fault found"),
        ("", "q1s5", 3, "No verdict: your line has --kv-offloading-size"),  # It fills no block.
        ("connector-loads-all-blocks-into-the-first", "q1s34", 1, "Your deployment is affected"),
    ],
)
def test_a_line_that_offloads_its_kv_cache_gets_a_verdict_once_blocks_were_loaded(
    folder, fault, batch, status, verdict
):
    line = ["tiny", *ONE_RANK, "--max-num-seqs=2", "--block-size=16", "--enforce-eager"]
    command = diagnose(*line, "--kv-offloading-size=8", options=("--minutes=0", f"--batch={batch}"))
    ended, output = call(command, folder, environment(fault))
    run = read_run(folder / "out")
    assert ended == status and run.advice[0].startswith(verdict), output
    failing = {case.id.split("/")[1] for case in run.cases if case.verdict != "pass"}
    assert failing == ({"twin-connector"} if fault else set())


def test_a_line_that_balances_its_experts_gets_an_engine_in_which_they_move(folder):
    experts = {"model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"], "head_dim": 64}
    experts |= {"num_experts": 64, "moe_intermediate_size": 64, "num_attention_heads": 2}
    config = MODEL | experts | {"num_key_value_heads": 2, "hidden_size": 128}
    (folder / "tiny/config.json").write_text(json.dumps(config))
    line = ["tiny", "-tp", "2", "-ep", "--enable-eplb", "--eplb-config.num_redundant_experts=32"]
    line += ["--max-num-seqs=2", "--enforce-eager"]
    status, output = call(diagnose(*line, options=("--minutes=0", "--batch=q3,q1s4,q1s5")), folder)
    assert status == 0 and "moving experts" in " ".join(output.split()), output
    (balanced,) = (e for e in read_run(folder / "out").engines if "eplb_config" in e.overrides)
    assert balanced.ranks == 2 and "/twin-eplb/" in balanced.id


def test_a_failing_call_of_llm_comes_back_as_a_call(folder):
    (folder / "run.py").write_text(
        "import os, vllm\nos.environ['VLLM_USE_BREAKABLE_CUDAGRAPH'] = '1'\n"
        f"vllm.LLM('tiny', hf_overrides={ONE_RANK[1]}, max_num_seqs=4, compilation_config=0)"
    )
    status, output = call([*diagnose()[:-2], "run.py"], folder, environment("cloned-seq-lens"))
    passing = output.partition("This line passes:\n")[2]
    assert status == 1 and passing.startswith("os.environ['VLLM_USE_BREAKABLE_CUDAGRAPH']"), output
    assert "    compilation_config={'mode': 0, 'cudagraph_mode': 'PIECEWISE'},\n)" in passing


def test_a_container_s_drafter_of_the_speculators_format_brings_its_target(folder):
    layers = MODEL | json.loads(ONE_RANK[1])
    (folder / "tiny/config.json").write_text(json.dumps(layers))
    about = {"proposal_methods": [{"speculative_tokens": 2}], "verifier": {"name_or_path": "tiny"}}
    drafter = {"speculators_model_type": "eagle3", "speculators_config": about}
    drafter |= {"transformer_layer_config": layers | {"num_hidden_layers": 1}}
    (folder / "head").mkdir()
    (folder / "head/config.json").write_text(json.dumps(drafter | {"draft_vocab_size": 800}))
    line = "docker run -v .:/w vllm/vllm-openai --max-num-seqs 2 --model /w/head -cc.mode=0"
    command = diagnose(options=("--minutes=0", "--batch=q4"))[:-2]
    status, output = call([*command, *line.split()], folder)
    assert status == 0 and "2 drafts from eagle3" in output, output
    assert read_run(folder / "out").not_checked[0].startswith("the vLLM of vllm/vllm-openai")


def test_a_drafter_is_fitted_to_the_twin_and_checked(folder):
    head = {"num_attention_heads": 2, "num_key_value_heads": 1, "hidden_size": 128}
    drafter = MODEL | head | {"architectures": ["Eagle3LlamaForCausalLM"], "num_hidden_layers": 1}
    (folder / "head").mkdir()
    (folder / "head/config.json").write_text(json.dumps(drafter | {"draft_vocab_size": 800}))
    speculation = json.dumps({"method": "eagle3", "model": "head", "num_speculative_tokens": 2})
    (folder / "drafts.toml").write_text(
        '[[scenario]]\nname = "drafts"\nrequests.a = [3, 6]\nsteps = [{ a = "draft 2 accept 1" }]'
    )
    line = [
        "tiny",
        *ONE_RANK,
        "--max-num-seqs=2",
        "-cc.mode=0",
        "--speculative-config",
        speculation,
    ]
    options = "--minutes=0", "--scenarios=drafts.toml"
    status, output = call(diagnose(*line, options=options), folder)
    assert status == 0 and "2 drafts from eagle3" in " ".join(output.split()), output
    assert not any("drafter" in gap for gap in read_run(folder / "out").not_checked)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["tiny", "--max-num-sqs", "4"], "vllm serve: unrecognized arguments: --max-num-sqs"),
        (["no/such/folder"], "the model 'no/such/folder' is neither a folder nor"),
        (["tiny", "--max-model-len", "65"], "vLLM cannot serve this line here: .*max_model_len"),
    ],
)
def test_a_line_that_vllm_refuses_is_refused_in_one_line(folder, flags, cause):
    status, output = call(diagnose(*flags), folder)
    assert status == 4 and re.match(f"cgcheck: {cause}", output.splitlines()[-1]), output
    assert not (folder / "out").exists()


@pytest.mark.parametrize("options", [["--minutes=-1"], ["--minutes=x"], ["--batch=q"], ["--nope"]])
def test_a_bad_option_has_the_status_that_it_has_for_a_run(folder, options):
    assert call(diagnose("tiny", options=options), folder)[0] == 4


def test_an_interruption_gives_no_verdict_and_leaves_no_process(folder):
    variables = environment(cold=True)
    process = start(diagnose("tiny", *ONE_RANK, options=["--minutes=5"]), folder, variables)
    next(line for line in process.stdout if line.endswith("] starting\n"))
    process.send_signal(signal.SIGTERM)
    status, output = finish(process)
    assert status == 2 and "No verdict" in output and not marked(variables)
    assert read_run(folder / "out").incomplete == "interrupted"


def test_the_files_beside_a_config_are_read_and_what_the_twin_lacks_points_to_real(folder):
    quantization = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "FP8"}}
    (folder / "tiny/hf_quant_config.json").write_text(json.dumps(quantization))
    modules = [{"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"}]
    (folder / "tiny/modules.json").write_text(json.dumps(modules))
    line = "tiny", *ONE_RANK, "--max-num-seqs=4", "-cc.mode=0"
    status, output = call(diagnose(*line), folder)
    assert status == 4 and "a pooling model never decodes" in output, output
    status, output = call(diagnose(*line, options=("--minutes=0", "--batch=q5")), folder)
    run = read_run(folder / "out")
    assert status == 0 and "twin: a pooling model, TRITON_ATTN" in output, output
    assert any(gap.startswith("the quantized weights") for gap in run.not_checked)
    assert "cgcheck diagnose --real" in run.advice[-1]


def test_a_model_in_mistral_s_format_gets_a_twin(folder):
    params = {"dim": 128, "n_layers": 4, "head_dim": 64, "hidden_dim": 256, "n_heads": 2}
    params |= {"n_kv_heads": 1, "norm_eps": 1e-5, "vocab_size": 1000, "rope_theta": 1e6}
    (folder / "tiny/config.json").unlink()
    (folder / "tiny/params.json").write_text(json.dumps(params))
    status, output = call(diagnose("tiny", "--max-num-seqs=4", "-cc.mode=0"), folder)
    assert status == 0 and "No fault found" in output, output
