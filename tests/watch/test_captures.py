"""What a watched graph is taken to read."""

from types import SimpleNamespace

import pytest
import torch

from cgcheck.engine.observe.live.captures import Capture
from cgcheck.engine.observe.live.recorder import LiveRecorder
from cgcheck.engine.observe.observer import Pass
from cgcheck.graphs import Block, Launch
from cgcheck.graphs.memory import Allocator
from tests.watch.test_worker import decodes


def reading(tensor):
    return [Launch("kernel", frozenset({tensor.data_ptr()}), True, {})]


@pytest.mark.parametrize(("pooled", "changed"), [(True, []), (False, ["plan"])])
def test_a_plan_that_the_captured_forward_makes_itself_need_not_come_back(pooled, changed):
    plan = torch.zeros(4)
    snapshot = Pass(roots={"layer": SimpleNamespace(plan=plan)}).snapshot()
    capture = Capture(snapshot)
    capture.add(reading(plan), snapshot, [Block(plan.data_ptr(), 16, pooled, True)])
    fields = capture.changed_fields(Pass(roots={"layer": SimpleNamespace(plan=None)}))
    assert [field.name for field in fields] == changed


def test_memory_that_an_emptied_cache_unmaps_is_named_before_the_next_replay():
    class Graph:
        def launches(self):
            return reading(scratch)

    scratch, graph, told = torch.zeros(4), Graph(), []
    blocks = [Block(scratch.data_ptr(), 16, False, True)]
    watcher = SimpleNamespace(started=id, compared=lambda _, step: told.extend(step.freed))
    recorder = LiveRecorder(watcher, Allocator(blocks.copy, object), pinned=False)
    recorder.graph_captured(graph)
    recorder.captured_all(SimpleNamespace(rank=None))
    blocks.clear()
    recorder.cache_emptied()
    recorder.batch = decodes(1)
    recorder.graph_replayed(graph)
    assert [freed.address for freed in told] == [scratch.data_ptr()]


@pytest.mark.parametrize("own", [True, False])
def test_a_graph_that_is_not_the_model_s_is_named_by_its_line_and_is_no_replay_of_a_step(own):
    scratch, told = torch.zeros(4), []
    graph = type("Graph", (), {"launches": lambda _: reading(scratch)})()
    blocks = [Block(scratch.data_ptr(), 16, False, True)]
    watcher = SimpleNamespace(started=id, compared=lambda _, step: told.extend(step.freed))
    recorder = LiveRecorder(watcher, Allocator(blocks.copy, object), pinned=False)
    recorder.in_own_capture = own
    recorder.graph_captured(graph)
    blocks.clear()
    recorder.captured_all(SimpleNamespace(rank=None))
    recorder.batch = decodes(1)
    recorder.graph_replayed(graph)
    assert ("test_captures.py:" in told[0].held_by, bool(recorder.other_graphs)) == (not own,) * 2
    assert bool(recorder.current.replayed) == own
