"""What a scenario finds in the KV cache, on vLLM's own block pool."""

from types import SimpleNamespace

import torch
from vllm.v1.core.block_pool import BlockPool

from cgcheck.engine.drive.cache_reset import CacheReset

BLOCKS, PAGES = 8, 2


def test_the_blocks_that_vllm_has_reserved_keep_their_content_and_go_to_no_request():
    pool = BlockPool(BLOCKS, enable_caching=False, hash_block_size=16)
    held = [block.block_id for block in pool.get_new_blocks(2)]
    layer = torch.ones(BLOCKS * PAGES, 16, 8)
    manager = SimpleNamespace(block_pool=pool, enable_caching=False)
    cache = CacheReset([layer], manager, torch.float32)
    layer.zero_()
    cache.reset(seed=0)
    kept = (layer == 1).flatten(1).all(1).view(BLOCKS, PAGES).all(1)
    assert cache.reserved == held == kept.nonzero().flatten().tolist()
    assert {block.block_id for block in pool.get_new_blocks(BLOCKS - 3)}.isdisjoint(held)
