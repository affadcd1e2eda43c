"""`--model`: reading a config, shrinking it, and running it."""

import http.server
import json
import shlex
import sys
import threading
from pathlib import Path

import pytest
from msgspec.structs import replace

from cgcheck.core.engine_changes import EngineChanges
from cgcheck.core.errors import BadInput
from cgcheck.core.user_model import Quantized, UserModel
from cgcheck.planning.matrix import read_matrix
from cgcheck.planning.selection import Selection
from cgcheck.planning.user_matrix import fitted_matrix
from cgcheck.planning.user_model import read_model
from cgcheck.process.group import ask
from cgcheck.results.run import read_run
from tests.engines import SETUPS
from tests.processes import CGCHECK, call, environment

CONFIGS = Path(__file__).parents[2] / "configs"
SMALL = ["--engine-arg=capture_sizes=[2]", "--engine-arg", "max-num-seqs=2"]
NARROW = {"hidden_size": 256, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 128}
LONG = {"model_type": "llama", "max_position_embeddings": 10**9}
V4 = next(row.setup.model for row in read_matrix(False).entries if row.setup.name == "compressed")
OWN_CODE = """
import os
from transformers import LlamaConfig, LlamaForCausalLM, LlamaModel

open(os.environ["IMPORT_MARK"], "w").close()

class MineConfig(LlamaConfig):
    model_type = "mine"

class MineModel(LlamaModel):
    config_class = MineConfig

class MineForCausalLM(LlamaForCausalLM):
    config_class = MineConfig
"""


def multimodal(kind, architecture, **text):
    return {"model_type": kind, "architectures": [architecture], "text_config": NARROW | text}


@pytest.fixture
def shrink(launcher):
    folder, fault = launcher
    fault.write_text("")
    return lambda config, **more: ask(folder, UserModel("x", "x", config, **more), None)


def published(name):
    return read_model(str(CONFIGS / f"{name}.json"), trusted=False).config


def test_a_published_config_keeps_its_heads_and_says_what_it_lost(shrink):
    config = published("SmolLM2-135M-Instruct")
    shrunk = shrink(config)
    for key in ("hidden_size", "num_attention_heads", "num_key_value_heads", "rope_theta"):
        assert shrunk.config[key] == config[key]
    assert shrunk.changes == (
        "num_hidden_layers 30 -> 2",
        "vocab_size 49152 -> 512",
        "intermediate_size 1536 -> 256",
    )


def test_a_built_in_drafter_reads_layers_that_the_shrunk_model_has(shrink):
    config = published("SmolLM2-135M-Instruct") | {"dspark_target_layer_ids": [27, 28, 29]}
    assert shrink(config).config["dspark_target_layer_ids"] == [0, 1]


def test_a_config_that_does_not_state_the_size_of_a_head_keeps_its_width(shrink):
    shrunk = shrink(published("pythia-1.4b"))
    assert (shrunk.config["hidden_size"], shrunk.dtype) == (2048, "float16")


def test_a_wide_model_gets_narrow_without_changing_the_size_of_a_head(shrink):
    shrunk = shrink({"model_type": "llama", "hidden_size": 4096, "num_attention_heads": 32})
    assert (shrunk.config["hidden_size"], shrunk.config["head_dim"]) == (512, 128)


def test_a_model_that_stays_too_large_gets_the_heads_of_one_rank(shrink):
    shrunk = shrink({"model_type": "gpt2", "n_embd": 16384, "n_head": 128})
    assert (shrunk.config["n_head"], shrunk.config["n_embd"]) == (4, 512)


def test_a_layer_of_each_kind_is_kept(shrink):
    assert shrink(published("SmolLM3-3B")).config["no_rope_layers"] == [1, 1, 1, 0]
    kinds = ["conv"] * 4 + ["full_attention"] * 4
    hybrid = shrink(SETUPS["lfm"].model | {"num_hidden_layers": 8, "layer_types": kinds})
    assert (hybrid.config["layer_types"], hybrid.recurrent) == (kinds[:5], ("SHORT_CONV",))


def test_a_layer_that_is_cut_leaves_no_cache_behind_that_nothing_writes(shrink):
    kinds = {"layers_block_type": ["mamba", "hybrid"] * 3, "hybrid_layer_ids": [1, 3, 5]}
    config = {"model_type": "zamba2", "num_hidden_layers": 6, "hidden_size": 256} | kinds
    shrunk = shrink(config).config
    assert max(shrunk["hybrid_layer_ids"]) < shrunk["num_hidden_layers"] < 6


def test_a_table_of_very_many_positions_is_never_made(shrink):
    assert shrink(LONG | NARROW).config["max_position_embeddings"] == 1 << 18


def test_layers_that_borrow_a_cache_shrink_with_those_that_lend_it(shrink):
    shrunk = shrink({"model_type": "gemma4_text", "num_kv_shared_layers": 18} | NARROW)
    assert (shrunk.config["num_hidden_layers"], shrunk.config["num_kv_shared_layers"]) == (12, 6)


def test_a_layer_stays_between_those_that_vllm_keeps_out_of_a_packed_cache(shrink):
    config = published("SmolLM2-135M-Instruct")
    assert shrink(config, cache_dtype="turboquant_4bit_nc").config["num_hidden_layers"] == 3


def test_experts_shrink_to_fewer_active_than_present_and_one_layer_of_them_stays(shrink):
    shrunk = shrink({"model_type": "glm4_moe", "first_k_dense_replace": 3} | NARROW)
    keys = "num_hidden_layers", "first_k_dense_replace", "n_routed_experts", "num_experts_per_tok"
    assert [shrunk.config[key] for key in keys] == [2, 1, 8, 2] and not shrunk.no_reference


def test_llama_4_keeps_one_active_expert_and_is_promised_no_full_graph(shrink):
    shrunk = shrink({"model_type": "llama4_text", "num_experts_per_tok": 1} | NARROW)
    assert (shrunk.config["num_experts_per_tok"], shrunk.no_reference) == (1, "")
    assert shrunk.most_support == "NEVER"
    assert shrunk.max_length == 8191, "from there on, only Transformers scales its queries"
    short = shrink({"model_type": "llama4_text"} | NARROW | {"max_position_embeddings": 256})
    assert short.max_length == 256


def test_a_model_that_reads_its_own_tensors_as_it_is_built_is_shrunk(shrink):
    assert shrink({"model_type": "bloom", "n_layer": 8}).config["n_layer"] == 2


def test_a_reference_that_would_leave_a_weight_unset_is_not_used(shrink):
    """Transformers gives this model's second layer experts, and vLLM does not."""
    experts = {"n_routed_experts": 8, "moe_intermediate_size": 64}
    shrunk = shrink(SETUPS["diffkv"].model | experts | {"hybrid_layer_pattern": [0, 0]})
    assert shrunk.no_reference.startswith("its model lacks model.layers.1.mlp")
    assert shrunk.fixed_backends == ("TRITON_ATTN_DIFFKV",)


def test_a_reference_with_another_window_than_vllm_s_is_not_used(shrink):
    """vLLM adds a token to Cohere's, and Transformers adds one to MiMo's."""
    config = {"sliding_window": 12, "num_hidden_layers": 4} | NARROW
    assert "vLLM's model 13" in shrink({"model_type": "cohere2"} | config).no_reference
    assert "its window has 13" in shrink(SETUPS["diffkv"].model).no_reference
    assert not shrink({"model_type": "mistral"} | config).no_reference


def test_an_omni_model_is_its_thinker_whose_absent_encoder_reads_a_constant(shrink):
    vision = {"image_size": 768, "apply_vit_abs_pos_embed": True}
    thinker = {"model_type": "qwen3_omni_moe_thinker", "vision_config": vision}
    config = {"model_type": "qwen3_omni_moe", "thinker_config": thinker | {"text_config": NARROW}}
    assert shrink(config).config["text_config"]["num_hidden_layers"] == 2


def test_a_model_that_would_need_a_processor_s_files_is_checked_without_its_media(shrink):
    shrunk = shrink(multimodal("aria", "AriaForConditionalGeneration", model_type="aria_text"))
    assert shrunk.attends and "processor's files" in shrunk.lacks["images"]


def test_a_model_with_two_layers_for_each_of_its_config_is_shrunk(shrink):
    shrunk = shrink(multimodal("cosmos3_edge", "Cosmos3EdgeForConditionalGeneration"))
    assert shrunk.config["text_config"]["num_hidden_layers"] == 2


def test_a_multimodal_model_without_a_class_for_its_text_is_shrunk_whole(shrink):
    text = {"model_type": "qwen3_vl_text", "num_hidden_layers": 36} | NARROW
    config = {"model_type": "qwen3_vl", "architectures": ["Qwen3VLForConditionalGeneration"]}
    shrunk = shrink(config | {"text_config": text})
    assert shrunk.config["text_config"]["num_hidden_layers"] == 2 and shrunk.no_reference


def has_engines_with_images(model):
    matrix = fitted_matrix(read_matrix(False), Selection(model="m"), {"m": model}, EngineChanges())
    return any(row.setup.images and row.setup.model == model.with_images for row in matrix.entries)


def test_a_multimodal_model_gets_engines_with_images_and_no_encoder_is_built(shrink):
    """Pixtral's encoder cannot be built if only a part of it is left without memory."""
    config = {"model_type": "mistral3", "architectures": ["Mistral3ForConditionalGeneration"]}
    shrunk = shrink(config | {"text_config": {"model_type": "mistral"} | NARROW})
    assert has_engines_with_images(shrunk) and not shrunk.no_reference
    assert shrunk.with_images["text_config"] == shrunk.config


def test_one_that_takes_no_images_has_its_text_checked_and_says_so(shrink):
    config = {"model_type": "qwen2_audio", "architectures": ["Qwen2AudioForConditionalGeneration"]}
    shrunk = shrink(config | {"text_config": {"model_type": "qwen2"} | NARROW})
    assert shrunk.changes[-1].startswith("no images (vLLM takes none for it")
    assert not has_engines_with_images(shrunk)


def gpu_setups(model):
    matrix = fitted_matrix(read_matrix(False), Selection(model="m"), {"m": model}, EngineChanges())
    return {row.setup.name: row.setup for row in matrix.entries}


def test_a_quantized_model_gets_engines_of_its_own_or_the_summary_says_why_not(shrink):
    method = {"quantization_config": {"quant_method": "fp8", "activation_scheme": "static"}}
    shrunk = shrink({"model_type": "llama"} | NARROW | method)
    assert shrunk.changes[-1] == "no quantization (its kernels need a GPU)"
    assert "m+quantized" not in gpu_setups(shrunk)
    setups = gpu_setups(replace(shrunk, quantized=Quantized(shrunk.config | method, "marlin")))
    assert [name for name in setups if "quantization_config" in setups[name].model] == [
        "m+quantized"
    ]
    assert setups["m+quantized"].options == {"kernel_config": {"moe_backend": "marlin"}}


def test_a_model_with_large_recurrent_states_gets_fewer_requests_at_once(shrink):
    """At the usual number, Nemotron-H took 75 GiB."""
    large = {"hidden_size": 8192, "num_heads": 256, "head_dim": 64, "state_size": 256}
    setups = gpu_setups(shrink({"model_type": "mamba2"} | large))
    seats = [setups[name].limits.max_num_seqs for name in ("m+mamba2", "m+drafts+mamba2")]
    assert seats == [15, 8]


def test_a_type_that_only_vllm_has_runs_without_its_code_and_the_summary_says_so(tmp_path):
    config = SETUPS["llama"].model | {"model_type": "internlm2", "auto_map": {"AutoConfig": "a.B"}}
    config |= {"architectures": ["InternLM2ForCausalLM"], "hidden_act": "silu", "bias": False}
    config |= {"rms_norm_eps": 1e-5, "rope_theta": 1e4, "tie_word_embeddings": False}
    (tmp_path / "config.json").write_text(json.dumps(config | {"pad_token_id": 2}))
    cases = [*SMALL, "--engine-arg=max_model_len=16", "--engine=FULL", "--batch=q1s5", "-n0"]
    status, output = call([*CGCHECK, "run", "--model", ".", *cases], tmp_path, environment())
    assert status == 0 and "Transformers did not judge 1 engine: it has no model" in output, output
    (case,) = read_run(tmp_path / "results/latest").cases
    assert "solo" in case.checks and "reference" not in case.checks


def test_a_model_without_attention_runs_on_the_backend_that_its_layers_dictate(shrink):
    model = shrink({"model_type": "mamba2", "time_step_limit": [0.0, {"__float__": "Infinity"}]})
    matrix = fitted_matrix(
        read_matrix(emulated=False), Selection(model="m"), {"m": model}, EngineChanges()
    )
    assert {row.only for row in matrix.entries} == {("MAMBA2",)}


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"model_type": "bert"}, "vLLM has no class for 'bert'"),
        ({"model_type": "unheard_of"}, "neither vLLM nor Transformers has a model of the type"),
        ({"model_type": "t5", "architectures": ["T5Model"]}, "vLLM has no class for T5Model"),
        ({"model_type": "deepseek_v3"}, "latent attention cannot be emulated"),
        ({"model_type": "qwen3_5_text"} | NARROW, "its GDN_ATTN layers cannot be emulated"),
        ({"model_type": "hrm_text"}, "attend in both directions"),
        ({"model_type": "gemma", "is_causal": False}, "attend in both directions"),
        (multimodal("diffusion_gemma", "DiffusionGemmaForBlockDiffusion"), "a diffusion model"),
        ({"model_type": "t5", "thinker_config": {}}, "reads its thinker alone"),
        (V4, "its FLASHMLA_SPARSE_DSV4 layers cannot be emulated"),
        ({"model_type": "mine", "auto_map": {"AutoConfig": "a.B"}}, "--trust-remote-code"),
        ({"model_type": "llama", "hidden_size": "wide"}, "vLLM cannot build it"),
        ({"model_type": "llama", "num_hidden_layers": 10**9}, "the limit is 500"),
        (LONG | {"rope_scaling": {"rope_type": "dynamic", "factor": 2}}, "the limit is 4194304"),
        ({"model_type": "gpt2", "n_embd": 16384, "n_head": 4}, "cannot be shrunk below"),
    ],
)
def test_a_model_that_cannot_be_checked_is_refused_with_the_cause(shrink, config, cause):
    with pytest.raises(BadInput, match=cause):
        shrink(config)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_folder_s_config_is_read_however_it_was_saved(tmp_path, encoding):
    (folder := tmp_path / "My Model").mkdir()
    (folder / "config.json").write_text('{"model_type": "a",\r\n"limit": Infinity}', encoding)
    model = read_model(f"{folder}/", trusted=False)
    assert (model.name, model.config["limit"]) == ("my-model", {"__float__": "Infinity"})


@pytest.mark.parametrize(
    ("text", "cause"),
    [(None, "cannot be read"), ("{", "not valid JSON"), ("[]", "object"), ("{}", "model_type")],
)
def test_a_folder_without_a_usable_config_is_refused(tmp_path, text, cause):
    if text:
        (tmp_path / "config.json").write_text(text)
    with pytest.raises(BadInput, match=cause):
        read_model(str(tmp_path), trusted=False)


@pytest.fixture
def hub():
    """Serves one model's config on loopback, and notes what is asked for."""
    # So few positions that a test's last token lies at the very end of their table.
    asked, body = [], json.dumps(published("gpt2") | {"n_positions": 8}).encode()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            asked.append(self.path)
            asked.extend(self.headers.get_all("Authorization", ()))
            found = self.path.startswith("/org/gpt2/") and self.path.endswith("/config.json")
            self.send_response(200 if found else 404)
            self.send_header("Content-Length", str(len(body) * found))
            self.send_header("X-Repo-Commit", "a" * 40)
            self.send_header("ETag", '"config"')
            self.end_headers()
            return found

        def do_GET(self):
            self.wfile.write(body * self.do_HEAD())

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", asked
        server.shutdown()


def test_a_name_fetches_only_the_config_and_a_failure_says_how_to_repeat_it(tmp_path, hub):
    address, asked = hub
    offline = {"HF_ENDPOINT": address, "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "0"}
    env = environment("cloned-seq-lens", NO_PROXY="127.0.0.1", **offline)
    status, output = call([*CGCHECK, "run", "--model", "org/absent"], tmp_path, env)
    assert status == 4 and "Hub gave no config.json" in output

    cases = ["--engine", "NONE", "--engine", "FULL", "--batch", "q1s8", "-n", "0"]
    command = [*CGCHECK, "run", "--model", "org/gpt2", *SMALL, *cases]
    status, output = call(command, tmp_path, env)
    assert status == 1 and "Shrunk: num_hidden_layers 12 -> 2" in output
    failed, passed = read_run(tmp_path / "results/latest").cases
    assert (failed.verdict, passed.verdict) == ("fail", "pass") and "/gpt2+" in failed.id
    assert "--model=org/gpt2 '--engine-arg=capture_sizes=[2]'" in shlex.join(failed.repeat)
    assert {Path(path).name for path in asked if "/resolve/" in path} == {"config.json"}


def test_a_line_s_token_revision_and_download_folder_are_honoured(tmp_path, hub):
    address, asked = hub
    online = {"HF_ENDPOINT": address, "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "0"}
    # Too long a context ends the diagnosis as soon as it has the config.
    line = [*CGCHECK, "diagnose", "--", "vllm", "serve", "org/gpt2", "--max-model-len=99"]
    env = environment(NO_PROXY="127.0.0.1", **online)
    status, output = call([*line, "--revision=v2", "--hf-token=s3cret"], tmp_path, env)
    assert status == 4 and "cannot serve this line" in output and "s3cret" not in output, output
    assert {"/org/gpt2/resolve/v2/config.json", "Bearer s3cret"} <= set(asked)

    asked.clear()
    (tmp_path / "hub").rename(tmp_path / "downloads")
    status, output = call([*line, "--revision=v2", "--download-dir=downloads"], tmp_path, env)
    assert "cannot serve this line" in output, output
    assert not [path for path in asked if path.endswith("/config.json")]


def test_a_model_s_own_code_runs_only_when_it_is_trusted(tmp_path):
    classes = {"AutoConfig": "Config", "AutoModel": "Model", "AutoModelForCausalLM": "ForCausalLM"}
    config = {"model_type": "mine", "hidden_size": 64, "num_attention_heads": 1}
    config["auto_map"] = {auto: f"mine.Mine{name}" for auto, name in classes.items()}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "mine.py").write_text(OWN_CODE)
    assert read_model(str(tmp_path), trusted=False).code == {}

    mark = tmp_path / "imported"
    env = environment(IMPORT_MARK=str(mark), HF_HOME=str(tmp_path), XDG_CACHE_HOME=str(tmp_path))
    command = [sys.executable, "-P", *CGCHECK[1:], "run", "--model", ".", "--trust-remote-code"]
    status, output = call([*command, *SMALL, "--engine=FULL", "--batch=q1s5"], tmp_path, env)
    assert status == 0 and mark.exists(), output
