"""Weights that are drawn in place, in the forms in which vLLM's layers hold them."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

from cgcheck.core.errors import BadInput
from cgcheck.engine.models.weights.draw import draw_for_vllm
from cgcheck.engine.models.weights.quantized import check_quantization
from cgcheck.engine.tensors import row_errors

HIDDEN, VOCABULARY = 256, 512


def holding(kind="Layer", **members):
    layer = type(kind, (nn.Module,), {})()
    for name, value in members.items():
        is_tensor = isinstance(value, torch.Tensor)
        setattr(layer, name, nn.Parameter(value, requires_grad=False) if is_tensor else value)
    return layer


def linear(outputs, inputs=HIDDEN, dtype=torch.float32, **beside):
    return holding(weight=torch.empty(outputs, inputs, dtype=dtype), **beside)


def drawn(config=None, **layers):
    whole = SimpleNamespace(org_vocab_start_index=0)
    table = holding(weight=torch.empty(VOCABULARY, HIDDEN), shard_indices=whole)
    model = holding(embeddings=table, **layers)
    draw_for_vllm(model, config, [table.weight])
    return model


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.int8])
@pytest.mark.parametrize("scales", [(1,), (HIDDEN, 1), (2, 2)])
def test_weights_of_8_bits_and_their_scales_give_the_unquantized_model(dtype, scales):
    beside = {"weight_scale": torch.empty(scales), "input_scale": torch.empty(1)}
    layer = drawn(proj=linear(HIDDEN, dtype=dtype, **beside)).proj
    values = layer.weight.float() * layer.weight_scale.unique()
    assert layer.weight.dtype == dtype and 0 < layer.input_scale < 1
    assert row_errors(values, drawn(proj=linear(HIDDEN)).proj.weight).max() < 0.05


def test_weights_of_4_bits_lie_evenly_around_their_zero_point():
    layer = holding(
        qweight=torch.empty(HIDDEN, HIDDEN // 8, dtype=torch.int32),
        qzeros=torch.empty(2, HIDDEN // 8, dtype=torch.int32),
        scales=torch.empty(2, HIDDEN),
        input_size=HIDDEN,
        output_size=HIDDEN,
    )
    drawn(proj=layer)
    codes, zeros = (
        torch.cat([raw % 16, raw // 16]).float()
        for raw in (layer.qweight.view(torch.uint8), layer.qzeros.view(torch.uint8))
    )
    values = (codes - zeros.unique()) * layer.scales.unique() * HIDDEN**0.5
    assert abs(values.mean()) < 0.02 and 0.4 < values.std() <= 1


@pytest.mark.parametrize(
    ("layer", "cause"),
    [
        (linear(8), "none of the layers"),
        (linear(8, dtype=torch.int16), "torch.int16"),
        (linear(8, dtype=torch.int8, codebook=torch.empty(4)), "its codebook"),
    ],
)
def test_a_quantization_that_cannot_be_drawn_is_named(layer, cause):
    with pytest.raises(BadInput, match=cause):
        check_quantization(layer)


def test_a_norm_that_adds_one_gets_zero_and_an_absent_encoder_gets_nothing():
    norm = holding("OwnNorm", weight=torch.ones(4), zero_centered=True)
    assert not drawn(norm=norm, of_encoder=torch.empty(4, device="meta")).norm.weight.any()


def test_a_table_of_experts_gives_each_token_distinct_ones():
    gate = holding(table=torch.empty(VOCABULARY, 2, dtype=torch.int32))
    drawn(SimpleNamespace(n_routed_experts=8, num_experts_per_tok=2), gate=gate)
    assert len(gate.table.unique(dim=0)) == 8 * 7 and gate.table.diff().all()


def test_a_router_with_rows_for_shared_experts_still_routes_by_token():
    model = drawn(SimpleNamespace(n_routed_experts=8, num_experts_per_tok=2), gate=linear(8 + 2))
    scores = (model.embeddings.weight @ model.gate.weight.T)[:, :8].sort(descending=True).values
    assert (scores[:, 1] > 0).all() and (scores[:, 2] < 0).all()


@pytest.mark.parametrize("fused", [False, True])
def test_an_indexer_ranks_a_token_s_own_key_first_by_a_wide_margin(fused):
    heads, size, rank = 4, 128, 192
    asks = linear(heads * size, rank)
    if fused:
        both = linear(size + heads, output_sizes=[size, heads])
        indexer = {"dsa_indexer": holding(wkv_index=both, wq_index=asks)}
        keys, head_weights = both.weight.split(both.output_sizes)
    else:
        parts = holding(wk=linear(size), wq_b=asks, weights_proj=linear(heads))
        indexer, keys, head_weights = {"indexer": parts}, parts.wk.weight, parts.weights_proj.weight
    layer = holding(
        **indexer, fused_qkv_a_proj=linear(rank + 64), q_lora_rank=rank, qk_rope_head_dim=64
    )
    rows = drawn(attention=layer).embeddings.weight
    queries = rows @ layer.fused_qkv_a_proj.weight[:rank].T @ asks.weight.T
    by_head = (queries.view(-1, heads, size) @ (rows @ keys.T).T).relu()
    scores = (by_head * (rows @ head_weights.T)[..., None]).sum(1)
    assert (scores.diagonal() > 3 * scores.median(-1).values).all()
    assert torch.equal(scores.argmax(-1), torch.arange(VOCABULARY))
