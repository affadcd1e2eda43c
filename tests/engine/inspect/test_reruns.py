"""Which exceptions of an eager rerun only cost a graph's step that rerun."""

import functools
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from harness.core.evidence import Inspection
from harness.engine.inspect.repeater import Repeater
from harness.engine.inspect.reruns import _run_eagerly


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
