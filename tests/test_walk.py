import dataclasses
import functools
from types import SimpleNamespace

import torch

from harness.engine.snapshot import readers, take_snapshot
from harness.engine.walk import reachable_tensors
from harness.graphs import Launch


@dataclasses.dataclass(slots=True)
class Slotted:
    inner: object


def test_tensors_are_found_in_objects_containers_and_closures():
    table = torch.zeros(1)
    root = SimpleNamespace(
        wrapper=Slotted({"plan": [torch.zeros(1)]}),
        mask=lambda: table,
        bound=functools.partial(print, end=torch.zeros(1)),
    )
    root.cycle = root
    expected = {"wrapper.inner[plan][0]", "mask.<table>", "bound.keywords[end]"}
    assert set(reachable_tensors(root)) == expected


def test_a_launch_reads_a_tensor_if_it_holds_an_address_anywhere_inside():
    buffer = torch.zeros(8, dtype=torch.int32)
    snapshot = take_snapshot({"layer": SimpleNamespace(head=buffer[:4], tail=buffer[4:])})
    launch = Launch("kernel", frozenset({buffer[5:].data_ptr()}), True, {})
    assert readers(snapshot, [launch]) == {("layer", "head"): [], ("layer", "tail"): ["kernel"]}
