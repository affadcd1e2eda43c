"""What a live worker tells of a step that differs from its rerun, or from its request alone."""

import itertools
from types import SimpleNamespace
from unittest import mock

import numpy
import pytest
import torch

from cgcheck.checks.live import mismatches
from cgcheck.core.live import GRAPH_IN_DOUBT, LiveBatch
from cgcheck.engine.inspect.live.comparisons import Comparisons
from cgcheck.engine.inspect.live.samples import KeptRow, Match
from tests.engine.inspect.test_live import ALONE
from tests.watch.test_worker import FACTS

ROWS = torch.randn(4, 64, generator=torch.Generator().manual_seed(0))
BATCH = LiveBatch(1, "abcd", (0, 7, 0, 0), (1,) * 4, (True,) * 4, 4, 4, "full", 4, 4)


def step_of(first, forward=ROWS.clone, own_server=True):
    """Four requests with a row each. A nudge moves every row by a hundredth."""
    return SimpleNamespace(
        first={"final": first},
        run=lambda forward, nudge=None: {"final": forward() * (1.01 if nudge else 1)},
        call=SimpleNamespace(direct=forward, uncompiled=forward, as_dispatched=first.clone),
        may_run_uncompiled=own_server,
        places=range(4),
        batch=SimpleNamespace(query_start_loc_np=numpy.arange(5), num_reqs=4),
        inputs=SimpleNamespace(kept=(None, torch.zeros(4))),
    )


def compared(compare):
    """The findings' messages, and why anything was skipped."""
    model = SimpleNamespace(dtype=torch.half, quantization=None, is_moe=False, hf_text_config=None)
    cache, watcher = SimpleNamespace(cache_dtype="auto"), mock.Mock()
    runner = SimpleNamespace(model_config=model, cache_config=cache, device=torch.device("cuda"))
    compare(Comparisons(runner, watcher, ALONE, mock.Mock(first_wrong_layer=lambda *_: "")))
    told = (mismatches(FACTS, *call.args) for call in watcher.rerun.call_args_list)
    skipped = [call.args[1] for call in watcher.skipped.call_args_list]
    return [finding.message for finding in itertools.chain(*told)], skipped


@pytest.fixture
def unwritten(monkeypatch):
    """Makes a forward that leaves some rows as they were allocated, full of ever new leftovers."""
    seeded = torch.Generator().manual_seed(1)
    monkeypatch.setattr(torch, "empty", lambda *shape: torch.randn(*shape, generator=seeded))
    return lambda count: lambda: torch.cat([ROWS[count:], 0.1 + torch.empty(count, 64)])


@pytest.mark.parametrize("count", [1, 4])
def test_rows_of_uninitialised_memory_are_not_taken_for_sensitive_ones(unwritten, count):
    step = step_of(unwritten(count)(), unwritten(count))
    (message,), skipped = compared(lambda each: each.without_the_graph(BATCH, step))
    assert f"Wrong requests: {count}." in message and not skipped


def test_a_step_that_differs_and_cannot_be_judged_leaves_its_graph_in_doubt(unwritten):
    step = step_of(unwritten(4)(), unwritten(4), own_server=False)
    assert compared(lambda each: each.without_the_graph(BATCH, step)) == ([], [GRAPH_IN_DOUBT])


@pytest.mark.parametrize("invariant", [False, True])
def test_a_batch_invariant_server_must_have_equal_bits_without_its_graph(monkeypatch, invariant):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", str(int(invariant)))
    found, _ = compared(lambda each: each.without_the_graph(BATCH, step_of(ROWS * 1.0001)))
    assert ["promises equal bits" in message for message in found] == [True] * invariant


@pytest.mark.parametrize(
    ("request_", "on_context", "fails"), [(0, False, True), (1, False, False), (0, True, False)]
)
def test_so_must_a_first_prompt_chunk_alone(monkeypatch, request_, on_context, fails):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    step, kept = step_of(ROWS), KeptRow(BATCH, request_, 0, ROWS[2] * 1.0001)
    matches = [Match(2, kept, on_context)]
    found, _ = compared(lambda each: each.with_requests_alone(BATCH, step, step.first, matches))
    assert len(found) == fails
