"""What the drawn weights make a model do."""

from types import SimpleNamespace

import pytest
import torch
import transformers

from cgcheck.engine.models.weights.draw import draw_for_transformers
from cgcheck.engine.models.weights.routing import pass_channels_on, reserve_channels
from cgcheck.engine.models.weights.sharpen import sharpen
from cgcheck.engine.tensors import row_errors

SMALL = {"hidden_size": 256, "num_attention_heads": 4, "num_hidden_layers": 2, "vocab_size": 512}
SMALL |= {"intermediate_size": 64, "pad_token_id": 0}
LATENT = {"num_key_value_heads": 4, "kv_lora_rank": 64, "first_k_dense_replace": 2}
EXPERTS = {"num_key_value_heads": 4, "moe_intermediate_size": 64, "num_experts_per_tok": 2}
TOKENS = torch.randint(512, (2, 256), generator=torch.Generator().manual_seed(0))


def drawn(kind, **values):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SMALL | values)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    draw_for_transformers(model)
    return model.eval().requires_grad_(False)


@pytest.mark.parametrize(
    ("kind", "values"),
    [
        ("llama", {}),
        ("granite", {"attention_multiplier": 1 / 64}),
        ("phi3", {"num_key_value_heads": 2}),
        ("gpt2", {}),
        ("gpt_neox", {}),
        ("deepseek_v3", LATENT | {"q_lora_rank": None}),
        ("deepseek_v3", LATENT | {"q_lora_rank": 128}),
    ],
)
def test_few_keys_dominate_and_a_head_favours_its_own_token_in_any_layout(kind, values):
    shares = drawn(kind, **values)(TOKENS, output_attentions=True).attentions[0][:, :, 128:]
    assert shares[:, 0].diagonal(128, -2, -1).mean() > 0.4
    assert shares[:, 1:].amax(-1).mean() > 0.1


def test_scores_that_a_model_does_not_scale_leave_its_rounding_small():
    model = drawn("gemma4_text", num_hidden_layers=6, num_key_value_heads=2)
    exact = model.model(TOKENS).last_hidden_state
    for weight in model.parameters():
        weight.data = weight.data.bfloat16()
    assert row_errors(model.model(TOKENS).last_hidden_state, exact).max() < 0.1


@pytest.mark.parametrize(
    ("kind", "values"),
    [
        ("qwen3_moe", {"num_experts": 8}),
        ("gpt_oss", {"num_local_experts": 8}),
        ("glm4_moe", {"n_routed_experts": 8}),
    ],
)
def test_each_token_has_its_own_experts_which_no_rounding_or_context_changes(kind, values):
    model, choices = drawn(kind, **EXPERTS | values), []
    experts = model.model.layers[-1].mlp.experts
    experts.register_forward_pre_hook(lambda _, args: choices.append(args[1].sort().values))
    model(TOKENS)
    model.bfloat16()(TOKENS)
    model(TOKENS.flip(1))
    exact, rounded, backwards = (chosen.view(*TOKENS.shape, 2) for chosen in choices)
    assert torch.equal(exact, rounded) and torch.equal(exact, backwards.flip(1))
    assert len(exact.flatten(0, 1).unique(dim=0)) == 8 * 7 // 2


def test_fused_experts_matter_to_the_rows():
    model = drawn("qwen3_moe", num_experts=8, **EXPERTS)
    rows = model.model(TOKENS).last_hidden_state
    model.model.layers[-1].mlp.experts.down_proj.zero_()
    assert row_errors(model.model(TOKENS).last_hidden_state, rows).min() > 0.02


def test_a_drafter_keeps_the_channels_that_its_embedding_reserves():
    drafter = torch.nn.ModuleDict({"eh_proj": torch.nn.Linear(8, 4, bias=False)})
    with torch.no_grad():
        reserve_channels(drafter, torch.ones(5, 4), 3, 1)
        pass_channels_on(drafter)
        mixed = drafter["eh_proj"](both := torch.randn(8))
    assert mixed[3] == both[3] and mixed[0] != both[0]


def test_a_rank_s_share_of_the_heads_is_sharpened_where_no_inner_layer_counts_them():
    queries, keys = torch.nn.Linear(16, 2 * 8), torch.nn.Linear(16, 8)
    layer = SimpleNamespace(scaling=1, head_dim=8, num_heads=2, q_proj=queries, k_proj=keys)
    with torch.no_grad():
        sharpen(layer, SimpleNamespace(num_attention_heads=4))
    assert torch.allclose(queries.weight[:8], keys.weight)
