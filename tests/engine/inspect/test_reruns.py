"""What an eager rerun makes of exceptions, and of what earlier runs have left in memory."""

import functools
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from cgcheck.core.evidence import Inspection
from cgcheck.engine.inspect.repeater import Repeater
from cgcheck.engine.inspect.reruns import _run_eagerly
from cgcheck.graphs import Block
from cgcheck.graphs.memory import Allocator


def repeater(error, padded=True, a_rank_is_empty=False):
    forward = mock.Mock(has_padded_metadata=padded, has_only_padding=False)
    channel = SimpleNamespace(
        gather=lambda _, value: [value], on_any_rank=lambda _, flag: flag or a_rank_is_empty
    )
    made = mock.Mock(forward=forward, channel=channel, run=mock.Mock(side_effect=error))
    made.try_eagerly = functools.partial(Repeater.try_eagerly, made)
    return made


def test_a_forward_may_object_to_the_shapes_of_a_padded_step():
    _run_eagerly(repeater(RuntimeError("sizes must match")), True, seen := Inspection())
    assert seen.eager_exception == "RuntimeError: sizes must match" and not seen.bits_compared


@pytest.mark.parametrize(
    ("error", "padded"),
    [(RuntimeError, False), (torch.AcceleratorError, True), (torch.OutOfMemoryError, True)],
)
def test_any_other_exception_stops_the_engine(error, padded):
    with pytest.raises(error):
        _run_eagerly(repeater(error("it fails"), padded), True, Inspection())


def test_no_rank_starts_a_forward_that_an_empty_one_might_leave():
    full = repeater(RuntimeError(), a_rank_is_empty=True)
    _run_eagerly(full, True, seen := Inspection())
    assert seen.only_padding and not full.run.called


def leaking_step():
    """Its rows depend on a new tensor, and on free memory as a kernel's own output would."""
    freed, output = torch.zeros(2, 4), torch.ones(2, 4)
    free = [Block(freed.data_ptr(), freed.nbytes, pooled=False, live=False, spare=True)]

    def eager():
        output.copy_(1 + 0 * torch.empty(2, 4) + 0 * freed)
        freed.copy_(output)

    forward = mock.Mock(eager=eager, rows=output.clone, outputs=[output], has_only_padding=False)
    forward.recorder.allocator = Allocator(free.copy, int)
    forward.batch.num_tokens, forward.tokens = 2, lambda _: [(0, 5), (1, 9)]
    channel = SimpleNamespace(
        gather=lambda _, value: [value],
        on_any_rank=lambda _, flag: flag,
        rank=SimpleNamespace(number=0, count=1),
    )
    layer = mock.Mock(memory=torch.zeros(1), of_drafter=False, values=lambda *_: [])
    return Repeater(forward, [layer], mock.Mock(), torch.zeros(1), torch.Generator(), channel)


@mock.patch("cgcheck.engine.inspect.poison.poison_cache", mock.Mock())
@mock.patch.object(Repeater, "worst_slot", lambda *_: (0.0, None))
def test_nan_that_a_poisoned_run_has_freed_is_blamed_on_that_poison_alone():
    _run_eagerly(leaking_step(), True, seen := Inspection())
    assert [(leak.poisons, leak.requests) for leak in seen.leaks] == [
        (("unwritten memory",), (0, 1))
    ]
    assert seen.repeatable and seen.bits_compared and not seen.eager_rerun
