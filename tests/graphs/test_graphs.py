"""Reading launches and allocations, in the forms that the CUDA driver and PyTorch give them."""

import ctypes
import struct
from types import SimpleNamespace

import pytest
import torch
from cuda.bindings import driver

from cgcheck.checks.launches import describe_change
from cgcheck.engine.source_line import origin
from cgcheck.graphs import Block, Launch, Reader, cuda
from cgcheck.graphs.changes import VARIANT, launch_changes, old_values
from cgcheck.graphs.memory import Allocator, blocks_held, segment_blocks

HEAP = range(0x7F0000000000, 0x7F0000100000)


def launch(name="attend", addresses=(), **frozen):
    return Launch(name, frozenset(addresses), False, frozen)


def changes(old, fresh, again=None):
    found = launch_changes(old, fresh, again or fresh, HEAP.__contains__)
    return tuple(map(describe_change, found))


@pytest.mark.parametrize(
    ("was", "now", "kind"),
    [
        (struct.pack("f", 0.125), struct.pack("f", 0.1251), "float"),
        (struct.pack("if", 7, 0.125), struct.pack("if", 7, -3.0), "float"),
        ("0.125", "1e-05", "float"),
        (struct.pack("i", 16), struct.pack("i", 1 << 24), "value"),
        (struct.pack("Q", 0x7F00_3E00_0000), struct.pack("Q", 0x7F00_3E00_0200), "value"),
        ("16", "1", "value"),
    ],
)
def test_a_float_is_told_from_a_count_and_from_half_of_an_address(was, now, kind):
    old, fresh = [launch(scale=was)], [launch(scale=now)]
    assert [change.kind for change in launch_changes(old, fresh, fresh, HEAP.__contains__)] == [
        kind
    ]


def test_a_float_is_no_address_even_where_the_heap_begins_below_4_gib():
    old, fresh = ([launch(scale=struct.pack("f", scale))] for scale in (0.125, 0.126))
    assert launch_changes(old, fresh, fresh, range(1 << 32).__contains__)


@pytest.mark.parametrize(
    ("stack", "kind"), [(0x7FFC_3F00_0000, "value"), (0x7FFC_4F00_0000, "float")]
)
def test_the_lower_half_of_an_address_in_the_stack_is_no_float(stack, kind):
    """A CUTLASS kernel had these bytes on an H200. As floats they are 0.9916 and 0.9917."""
    old, fresh = packed(0x3F7D_D760), packed(0x3F7D_E2E0)
    blocks = [Block(stack, 8 << 20, pooled=False, live=True)]
    (change,) = launch_changes(old, fresh, fresh, HEAP.__contains__, blocks)
    assert change.kind == kind


def packed(*words):
    return [launch(params=struct.pack(f"{len(words)}Q", *words))]


def test_a_changed_word_of_a_struct_is_named_by_its_offset():
    assert changes(packed(7, 1), packed(7, 4)) == (
        "byte 8 of params of attend is 1 in the graph and 4 now",
    )


def test_addresses_and_bytes_that_differ_between_two_fresh_captures_are_noise():
    assert changes(packed(HEAP[0], 11), packed(HEAP[512], 22), packed(HEAP[512], 33)) == ()


def test_the_arguments_of_another_variant_are_not_compared():
    old, fresh = ([launch(params=bytes([n]), **{VARIANT: str(n)})] for n in (1, 2))
    assert changes(old, fresh) == ("the variant of attend is 1 in the graph and 2 now",)


def test_a_fresh_kernel_adopts_the_old_scalars_and_keeps_its_addresses():
    old, fresh = struct.pack("QQQI", HEAP[0], 5, 1, 2), struct.pack("QQQI", 6, HEAP[9], 3, 4)
    assert old_values(old, fresh, HEAP.__contains__) == struct.pack("QQQI", 6, HEAP[9], 1, 2)


def test_a_kernel_that_was_left_out_does_not_put_the_others_out_of_step():
    old = [launch("norm", grid="1"), launch("attend", grid="2")]
    fresh = [launch("norm", grid="1"), launch("plan"), launch("attend", grid="3")]
    assert changes(old, fresh) == (
        "plan is missing from the graph",
        "grid of attend is 2 in the graph and 3 now",
    )


def test_long_graphs_that_differ_are_counted():
    assert changes([launch()] * 900, [launch()] * 800) == (
        "the graph has 900 launches, and the step 800 others",
    )


def test_a_graph_holds_the_live_blocks_outside_its_pool_that_it_points_into():
    def segment(address, pool):
        used = {"size": 512, "requested_size": 40, "state": "active_allocated"}
        free = {"size": 1024, "requested_size": 8, "state": "inactive"}
        return {"address": address, "segment_pool_id": pool, "blocks": [free, used]}

    pools = {0x10000: (0, 0), 0x20000: (0, 1), 0x30000: (0, 2)}  # The last is sleep mode's.
    blocks = segment_blocks([segment(*each) for each in pools.items()], {(0, 1)})
    assert Allocator(blocks.copy, int).free_pool() == [Block(0x20000, 1024, True, live=False)]
    assert Allocator(blocks.copy, int).spare() == [Block(0x10000, 1024, False, False, spare=True)]
    assert blocks_held([launch("weights", [0x30400])], blocks)
    misses = launch("misses", [5, 0x10000, 0x10400 + 40, 0x20400])
    held = blocks_held([misses, launch("hits", [0x10400 + 39])], blocks)
    assert held == {Block(0x10400, 40, pooled=False, live=True): Reader("hits", doubtful=False)}


def test_a_block_is_held_in_doubt_only_if_no_launch_is_sure_of_it():
    block, sure = Block(64, 8, pooled=False, live=True), launch("attend", [64])
    doubtful = launch("copy", [68])._replace(doubtful=frozenset({68}))
    assert blocks_held([doubtful], [block]) == {block: Reader("copy", doubtful=True)}
    assert blocks_held([doubtful, sure, doubtful], [block]) == {block: Reader("attend", False)}


def test_the_free_pool_is_listed_again_only_after_a_capture_or_a_release():
    free = [Block(address, 8, pooled=True, live=False) for address in (8, 16, 24)]
    blocks, releases = [*free, Block(32, 8, True, True), Block(40, 8, False, False)], []
    allocator = Allocator(blocks.copy, releases.__len__)
    assert allocator.free_pool() == free
    blocks.pop(0)
    assert allocator.free_pool() == free
    allocator.pool_was_used()
    assert allocator.free_pool() == free[1:]
    releases.append(blocks.pop(0))
    assert allocator.free_pool() == free[2:]


def read_kernel(monkeypatch, symbol, *arguments, handle=0):
    values = [ctypes.create_string_buffer(data, len(data)) for data in arguments]
    table = (ctypes.c_void_p * 2)(*map(ctypes.addressof, values))
    node = driver.CUDA_KERNEL_NODE_PARAMS()
    node.kernelParams, node.gridDimX, node.gridDimY = ctypes.addressof(table), 4, 2

    node.kern = handle

    def parameter(_, index):
        if index == len(values):
            return driver.CUresult.CUDA_ERROR_INVALID_VALUE, None, None
        return driver.CUresult.CUDA_SUCCESS, 0, len(values[index])

    monkeypatch.setattr(driver, "cuKernelGetParamInfo", parameter)
    monkeypatch.setattr(driver, "cuKernelGetName", lambda _: (driver.CUresult.CUDA_SUCCESS, symbol))
    return cuda._kernel(node)


KERNELS = pytest.mark.parametrize(
    ("symbol", "of_aten"), [(b"attend", False), (b"_ZN2at6native18elementwise_kernelE", True)]
)


@KERNELS
def test_a_kernel_node_gives_its_grid_and_its_arguments_but_for_aten_s_structs(
    monkeypatch, symbol, of_aten
):
    frozen = read_kernel(monkeypatch, symbol, b"\3\0\0\0", b"\1" * 16).frozen
    assert (frozen["the grid"], frozen["argument 1"]) == ("(4, 2, 0)", b"\3\0\0\0")
    assert ("argument 2" in frozen) != of_aten


@KERNELS
def test_an_address_is_in_doubt_if_only_a_large_struct_of_aten_has_it(monkeypatch, symbol, of_aten):
    passed, both, left = HEAP[0], HEAP[512], HEAP[1024]
    pointers, axes = struct.pack("2Q", passed, both), struct.pack("66Q", left, *[both] * 65)
    kernel = read_kernel(monkeypatch, symbol, pointers, axes)
    assert kernel.addresses == {passed, both, left}
    assert kernel.doubtful == ({left} if of_aten else set())


def test_the_driver_s_copy_and_fill_nodes_give_their_lengths():
    copy, fill = driver.CUDA_MEMCPY3D(), driver.CUDA_MEMSET_NODE_PARAMS()
    copy.srcMemoryType = copy.dstMemoryType = driver.CUmemorytype.CU_MEMORYTYPE_DEVICE
    copy.WidthInBytes, fill.width = 48, 12
    assert cuda._copy(copy).frozen["the length"] == "48"
    assert cuda._fill(fill).frozen["the length"] == "12"


def test_a_failed_recompilation_is_traced_to_the_line_that_asked_for_it():
    attend = torch.compile(lambda x: x + 1, backend="eager")
    attend(torch.ones(1))
    with torch._dynamo.config.patch(error_on_recompile=True), pytest.raises(Exception) as raised:
        attend(torch.ones(2))
    line = origin([raised.value])
    assert line.startswith("It was compiling for tests/graphs/test_graphs.py:")
    assert line.endswith("attend(torch.ones(2))")


def test_two_specializations_of_a_triton_kernel_differ_though_their_names_do_not(monkeypatch):
    old, fresh = (
        [read_kernel(monkeypatch, b"attend", b"\3", handle=handle)] for handle in (16, 32)
    )
    assert changes(old, fresh) == ("the variant of attend is 0x10 in the graph and 0x20 now",)


def test_a_node_that_may_touch_memory_and_cannot_be_read_says_so(monkeypatch):
    address = ctypes.cast(ctypes.CDLL(None).getpid, ctypes.c_void_p).value
    answer = driver.CUresult.CUDA_SUCCESS, SimpleNamespace(fn=address)
    monkeypatch.setattr(driver, "cuGraphHostNodeGetParams", lambda node: answer)
    kinds = driver.CUgraphNodeType
    nodes = [(kinds.CU_GRAPH_NODE_TYPE_EMPTY, None), (kinds.CU_GRAPH_NODE_TYPE_HOST, None)]
    (found,) = cuda.ReadableGraph.launches(SimpleNamespace(_nodes=lambda: nodes))
    assert (found.name, found.readable) == ("CU_GRAPH_NODE_TYPE_HOST", False)
