"""The twin of a line whose drafter has a checkpoint of its own, emulated."""

import json

import pytest

from cgcheck.results.run import read_run
from tests.diagnose.test_command import MODEL, ONE_RANK, diagnose
from tests.processes import call

DEEP = MODEL | json.loads(ONE_RANK[1]) | {"num_hidden_layers": 12, "head_dim": 64}
GEMMA = DEEP | {"model_type": "gemma4_text", "architectures": ["Gemma4ForCausalLM"]}
GEMMA |= {"layer_types": ["sliding_attention", "full_attention"] * 6, "global_head_dim": 128}
GEMMA |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0, "sliding_window": 16}
ASSISTANT = {
    "model_type": "gemma4_assistant",
    "architectures": ["Gemma4AssistantForCausalLM"],
    "backbone_hidden_size": GEMMA["hidden_size"],
    "use_ordered_embeddings": True,
    "text_config": GEMMA
    | {"hidden_size": 256, "num_hidden_layers": 3}
    | {"layer_types": ["sliding_attention", "sliding_attention", "full_attention"]},
}
DRAFTS = '[[scenario]]\nname = "drafts"\nrequests.a = [3]\nsteps = [{ a = "draft 2 accept 1" }]'


def speculators(algorithm, **keys):
    """It reads layers that the shrunk target lacks."""
    about = {"proposal_methods": [{"speculative_tokens": 2}], "verifier": {"name_or_path": "model"}}
    layers = DEEP | {"model_type": "qwen3", "num_hidden_layers": 1}
    keys |= {"aux_hidden_state_layer_ids": [2, 6, 9], "mask_token_id": 999, "block_size": 3}
    keys |= {"speculators_model_type": algorithm, "speculators_config": about}
    return keys | {"transformer_layer_config": layers, "draft_vocab_size": 1000}


@pytest.mark.parametrize(
    ("model", "drafter", "method"),
    [
        (DEEP, speculators("dflash"), "dflash"),
        (DEEP, speculators("dspark", markov_rank=16), "dspark"),
        (GEMMA, ASSISTANT, "mtp"),
    ],
    ids=["dflash", "dspark", "assistant"],
)
def test_the_drafter_is_fitted_to_the_shrunk_target(tmp_path, model, drafter, method):
    for name, config in (("model", model), ("head", drafter)):
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps(config))
    (tmp_path / "drafts.toml").write_text(DRAFTS)
    speculation = json.dumps({"method": method, "model": "head", "num_speculative_tokens": 2})
    line = ["model", "--max-num-seqs=1", "--enforce-eager", "--speculative-config", speculation]
    status, output = call(
        diagnose(*line, options=("--minutes=0", "--scenarios=drafts.toml")), tmp_path
    )
    assert status == 0 and f"2 drafts from {method}" in " ".join(output.split()), output
    assert not any("drafter" in gap for gap in read_run(tmp_path / "out").not_checked)
