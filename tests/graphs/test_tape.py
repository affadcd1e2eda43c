"""The emulated graph, where a CPU would do more in a capture than a GPU does."""

import pytest
import torch

from cgcheck.graphs.tape import Tape, capture


@pytest.mark.parametrize(
    "use",
    [
        lambda rows, index: rows[index],
        lambda rows, index: rows.gather(0, index),
        lambda rows, index: torch.zeros(2).index_copy_(0, index, rows),
    ],
)
def test_an_index_that_the_graph_fills_may_be_out_of_range_in_the_capture(use):
    rows, index, order = torch.tensor([5.0, 6.0]), torch.full((2,), 99), torch.tensor([1, 0])
    with capture(tape := Tape()):
        result = use(rows, index.copy_(order))
    assert index.tolist() == [99, 99]
    tape.replay()
    assert result.tolist() == [6, 5]
    order.fill_(2)
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        tape.replay()


def test_a_wrong_shape_still_fails_the_capture():
    with pytest.raises(RuntimeError, match="must match"), capture(Tape()):
        torch.ones(2, dtype=torch.int64) + torch.ones(3, dtype=torch.int64)
