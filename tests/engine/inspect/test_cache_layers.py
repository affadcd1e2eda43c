"""Caches that only a GPU's kernels write, on vLLM's own specs and views of them."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from hypothesis import strategies as st
from vllm.v1.core.single_type_kv_cache_manager import CircularBufferManager, FullAttentionManager
from vllm.v1.kv_cache_interface import KVCacheGroup, MLAAttentionSpec

from cgcheck.core.evidence import Inspection
from cgcheck.core.step import Query
from cgcheck.engine.drive.page_layouts import fitting_layouts
from cgcheck.engine.inspect.allowed_writes import AllowedWrites
from cgcheck.engine.inspect.audit import Audit
from cgcheck.engine.inspect.cache_layers import Share, cache_layers
from tests.seeded import given

BLOCKS, SLOTS, KEY, SCALE = 4, 8, 128, 4
NOTHING_SCHEDULED = SimpleNamespace(kv_cache_block_copies=None, new_block_ids_to_zero=None)


@pytest.fixture(autouse=True, scope="module")
def without_pinned_memory():
    with mock.patch("vllm.utils.torch_utils.PIN_MEMORY", False):
        yield


def indexer_cache(apart, tokens_a_slot=1, manager=FullAttentionManager):
    spec = MLAAttentionSpec(
        block_size=SLOTS * tokens_a_slot,
        num_kv_heads=1,
        head_size=KEY + SCALE,
        dtype=torch.uint8,
        tokens_per_state=tokens_a_slot,
    )
    groups = [KVCacheGroup.from_layers({"k": manager.layer_config(spec)})]
    runner = SimpleNamespace(
        kv_cache_config=SimpleNamespace(num_blocks=BLOCKS, kv_cache_groups=groups),
        model_config=SimpleNamespace(dtype=torch.bfloat16),
        compilation_config=SimpleNamespace(static_forward_context={"k": None}),
        speculator=None,
        use_dcp=False,
    )
    view = torch.zeros(BLOCKS, 1, SLOTS, KEY + SCALE, dtype=torch.uint8)
    return view, cache_layers(runner, {"k": view}, {"k": apart})


def write_with_the_scale_apart(view, block, slot):
    page = view[block].flatten()
    page[slot * KEY :][:KEY] = 7
    page[SLOTS * KEY + slot * SCALE :][:SCALE] = 9


def audited(cache, query, *slots):
    """The request has block 2, and the step writes these slots of it."""
    view, layers = cache
    audit, seen = Audit(layers, layers[0].memory), Inspection()
    allowed = AllowedWrites([query], NOTHING_SCHEDULED, {0: [[2]]}, drafts=0)
    audit.mark(allowed, torch.Generator().manual_seed(0))
    for slot in slots:
        write_with_the_scale_apart(view, 2, slot)
    audit.look(allowed, seen)
    return seen.stray and seen.stray.first.token, seen.unwritten and seen.unwritten.token


@pytest.mark.parametrize("slot", [0, 1, SLOTS - 1])
def test_one_written_slot_shows_where_a_page_keeps_its_scales_even_if_it_is_the_wrong_one(slot):
    pages = torch.zeros(3, 1, 1, SLOTS, KEY + SCALE, dtype=torch.uint8)
    apart, together, interleaved = pages
    write_with_the_scale_apart(apart, 0, slot)
    together[0, 0, slot] = interleaved[0, 0, :, slot] = 1
    assert [next(fitting_layouts(page), None) for page in pages] == [SCALE, 0, None]


@pytest.mark.parametrize(
    ("tokens_a_slot", "start", "count", "written", "stray", "unwritten"),
    [
        (1, 5, 1, [5], None, None),
        (1, 5, 1, [4, 5], 4, None),
        (1, 5, 2, [5], None, 6),
        (4, 7, 1, [1], None, None),
        (4, 7, 1, [], None, 4),
        (4, 8, 3, [], None, None),
        (4, 8, 3, [2], 8, None),
        (4, 3, 10, [0, 1, 2], None, None),
    ],
)
def test_a_step_writes_the_slots_that_it_completes_and_no_other(
    tokens_a_slot, start, count, written, stray, unwritten
):
    query = Query(0, start, count, decode=False)
    assert audited(indexer_cache(SCALE, tokens_a_slot), query, *written) == (stray, unwritten)


@pytest.mark.parametrize(
    ("apart", "manager"), [(None, FullAttentionManager), (SCALE, CircularBufferManager)]
)
def test_an_unknown_layout_and_a_ring_are_audited_by_whole_blocks(apart, manager):
    view, layers = cache = indexer_cache(apart, manager=manager)
    audit, seen = Audit(layers, layers[0].memory), Inspection()
    query = Query(0, 5, 1, decode=True)
    assert audited(cache, query, 0) == (None, None)
    write_with_the_scale_apart(view, 3, 0)
    audit.look(AllowedWrites([query], NOTHING_SCHEDULED, {0: [[2]]}, drafts=0), seen)
    assert seen.stray.first.block == 3


def test_reserved_blocks_are_context_and_no_step_may_write_them():
    _, (layer, _) = indexer_cache(SCALE)
    query = Query(0, 0, 1, decode=False)
    allowed = AllowedWrites([query], NOTHING_SCHEDULED, {0: [[2]]}, drafts=0, reserved=[1])
    reserved = set(range(SLOTS, 2 * SLOTS))
    assert set(allowed.context(layer).numbers) == reserved
    assert reserved.isdisjoint(allowed.writable(layer).numbers)


def test_packed_keys_that_round_differently_are_right_and_unrelated_ones_are_wrong():
    _, (keys, _) = indexer_cache(SCALE)
    true, noise, unrelated = torch.randn(3, 500, KEY, generator=torch.Generator().manual_seed(0))

    def errors(values):
        pair = (each.to(torch.float8_e4m3fn).view(torch.uint8).float() for each in (values, true))
        return keys.errors(*pair)

    assert not errors(2 * true + 0.1 * noise).any() and errors(unrelated).min() > 1


@given(st.integers(1, 4), st.integers(1, 5), st.integers(0, 60))
def test_the_ranks_shares_are_each_token_once_in_runs_that_take_turns(ranks, run, tokens):
    for rank in range(ranks):
        share = Share(rank, ranks, run)
        kept = [share.token(place) for place in range(share.among(tokens))]
        assert kept == [token for token in range(tokens) if token // run % ranks == rank]
