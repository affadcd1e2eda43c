"""Finds out where a packed cache keeps a slot's bytes, which vLLM's specs do not say."""

import collections
from collections.abc import Iterator

import torch

from cgcheck.core.step import Query, Step
from cgcheck.engine.drive.driven_engine import DrivenEngine
from cgcheck.engine.drive.exact_steps import run_exact_steps
from cgcheck.engine.inspect.cache_layers import Layer, Layouts, cache_layers, planes
from cgcheck.engine.inspect.recompiles import beyond_the_recompile_limit
from cgcheck.scenarios.scenario import Scenario
from cgcheck.scenarios.tokens import Tokens

_SCALE_BYTES = (0, 4, 8, 16, 32, 64)


def page_layouts(engine: DrivenEngine) -> Layouts:
    """Has each such layer write one slot into an empty cache."""
    layers = cache_layers(engine.runner, engine.recorder.caches, {})
    packed = [layer for layer in layers if layer.packed and layer.by_token]
    layouts: dict[str, int | None] = dict.fromkeys(layer.name for layer in packed)
    limits = engine.setup.limits
    for size in sorted({layer.tokens_a_slot for layer in packed}):
        if size < min(limits.max_model_len, limits.max_num_batched_tokens):
            layouts |= _probe(engine, [x for x in packed if x.tokens_a_slot == size], size)
    # Of ranks that share out the cache, only the first has written the slot.
    return engine.channel.gather("layouts", layouts)[0]


def _probe(engine: DrivenEngine, layers: list[Layer], count: int) -> Layouts:
    # The second step keeps the request, and so its blocks, beyond the first. As the prompt goes on,
    # a drafter writes no drafts.
    queries = Query(0, 0, count, decode=False), Query(0, count, 1, decode=False)
    scenario = Scenario("layout", tuple(Step((query,)) for query in queries))
    tokens = Tokens(scenario, engine.runner.vocab_size, engine.setup)
    engine.begin("solo")
    with torch.inference_mode():
        layers[0].memory.zero_()
    with beyond_the_recompile_limit():
        steps = run_exact_steps(engine, scenario, tokens, None)
        next(steps)
        blocks = engine.core.scheduler.kv_cache_manager.get_block_ids("0")
        found = {}
        for layer in layers:
            first = blocks[layer.group][0] * layer.per_block // layer.per_page
            page = engine.recorder.caches[layer.name][first : first + 1]
            found[layer.name] = next(fitting_layouts(page), None)
        collections.deque(steps, maxlen=0)
    return found


def fitting_layouts(page: torch.Tensor) -> Iterator[int]:
    """Those in which at most one slot is written. Whether it is the right one, the audit says."""
    raw = page.view(torch.uint8)
    for apart in (size for size in _SCALE_BYTES if size < raw.shape[-1]):
        by_slot = torch.cat(list(planes(raw, apart)), dim=-1) if apart else raw
        if by_slot.any(-1).any(1).count_nonzero() <= 1:
            yield apart
