import dataclasses
import functools
from types import SimpleNamespace

import torch

from cgcheck.engine.observe.snapshot import compare, readers, take_snapshot
from cgcheck.engine.observe.walk import reachable_tensors, route
from cgcheck.graphs import Launch, Reader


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
    found = readers(snapshot, [launch])
    assert found == {("layer", "head"): [], ("layer", "tail"): [Reader("kernel", doubtful=False)]}


def test_one_sure_reader_settles_that_a_tensor_is_read():
    snapshot = take_snapshot({"layer": SimpleNamespace(lengths=(lengths := torch.zeros(2)))})
    address = frozenset({lengths.data_ptr()})
    doubtful, sure = Launch("copy", address, True, {}, address), Launch("attend", address, True, {})

    def read_by(*launches):
        (field,) = compare(snapshot, readers(snapshot, launches), snapshot)
        return field.read_by, field.doubtful

    assert read_by() == ((), False)
    assert read_by(doubtful, doubtful) == (("copy",), True)
    assert read_by(doubtful, sure) == (("attend",), False)


def test_a_route_finds_the_same_place_in_the_next_step_s_metadata():
    def metadata():
        hidden = torch.zeros(1)
        tables = {1: [torch.zeros(1), torch.zeros(1)], "1x": torch.zeros(1)}
        return SimpleNamespace(a=torch.zeros(1), ab=SimpleNamespace(of=tables), mask=lambda: hidden)

    first, second = metadata(), metadata()
    found = reachable_tensors(second)
    assert len(found) == 5
    for path, tensor in found.items():
        assert functools.reduce(lambda at, lookup: lookup(at), route(first, path), second) is tensor
