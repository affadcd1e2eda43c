"""A CUDA graph that can say which addresses its kernels and copies hold."""

import ctypes
import itertools
import re
import struct
from collections.abc import Callable, Iterator
from typing import Any, Self

import torch
from cuda.bindings import driver

from cgcheck.graphs import Launch
from cgcheck.graphs.changes import VARIANT, old_values
from cgcheck.graphs.memory import GRAPH_POOLS

_NODE = driver.CUgraphNodeType
_ONLY_ORDER = (
    _NODE.CU_GRAPH_NODE_TYPE_EMPTY,
    _NODE.CU_GRAPH_NODE_TYPE_EVENT_RECORD,
    _NODE.CU_GRAPH_NODE_TYPE_WAIT_EVENT,
)
"""Nodes that touch no memory."""
_LAUNCH_PARAM_END, _LAUNCH_PARAM_BUFFER_POINTER, _LAUNCH_PARAM_BUFFER_SIZE = 0, 1, 2
_MOST_EXTRA_WORDS = 16
_ATEN = "at::"
_LARGEST_FILLED = 64
"""ATen's larger arguments have arrays for 25 axes or many tensors, and set only those in use."""


class ReadableGraph(torch.cuda.CUDAGraph):
    """Keeps the graph's description, which PyTorch drops once it has an executable."""

    def __new__(cls, keep_graph: bool = True) -> Self:
        return super().__new__(cls, True)

    def __init__(self, keep_graph: bool = True) -> None:
        super().__init__(True)  # type: ignore[call-arg]

    def capture_begin(self, *args: Any, **kwargs: Any) -> None:
        scrub_stack()
        super().capture_begin(*args, **kwargs)

    def capture_end(self) -> None:
        super().capture_end()
        GRAPH_POOLS.add(tuple(self.pool()))
        self.instantiate()

    def launches(self) -> list[Launch]:
        readers = {
            _NODE.CU_GRAPH_NODE_TYPE_KERNEL: (_kernel, driver.cuGraphKernelNodeGetParams),
            _NODE.CU_GRAPH_NODE_TYPE_MEMCPY: (_copy, driver.cuGraphMemcpyNodeGetParams),
            _NODE.CU_GRAPH_NODE_TYPE_MEMSET: (_fill, driver.cuGraphMemsetNodeGetParams),
        }
        launches = []
        for kind, node in self._nodes():
            if kind in readers:
                describe, read = readers[kind]
                launches.append(describe(_call(read, node)))
            elif kind not in _ONLY_ORDER and not _is_nccl_s_callback(kind, node):
                launches.append(Launch(kind.name, frozenset(), False, {}, readable=False))
        return launches

    def adopt_arguments(self, old: Self, is_address: Callable[[int], bool]) -> Iterator[str]:
        """Gives one ATen kernel after another the bytes that it has in `old`, addresses aside.

        Their scalars lie among uninitialised bytes, and only a replay tells the two apart.
        """
        for (node, ours), (_, theirs) in zip(self._kernels(), old._kernels(), strict=True):
            name, arguments = kernel_name(_symbol(ours).decode()), _arguments(ours)
            if not (name.startswith(_ATEN) and int(ours.kernelParams)):
                continue
            pairs = zip(_arguments(theirs), arguments, strict=True)
            if (adopted := [old_values(*pair, is_address) for pair in pairs]) != arguments:
                buffers = [ctypes.create_string_buffer(data) for data in adopted]
                table = (ctypes.c_void_p * len(buffers))(*map(ctypes.addressof, buffers))
                ours.kernelParams = ctypes.addressof(table)
                _call(driver.cuGraphKernelNodeSetParams, node, ours)
                self.instantiate()
                yield name

    def _nodes(self) -> Iterator[tuple[Any, Any]]:
        return _nodes(driver.CUgraph(self.raw_cuda_graph()))

    def _kernels(self) -> Iterator[tuple[Any, Any]]:
        for kind, node in self._nodes():
            if kind == _NODE.CU_GRAPH_NODE_TYPE_KERNEL:
                yield node, _call(driver.cuGraphKernelNodeGetParams, node)


class _Zeros(ctypes.Structure):
    _fields_ = [("words", ctypes.c_uint64 * (16 << 10))]


_LIBC, _ZEROS = ctypes.CDLL(None), _Zeros()


def scrub_stack() -> None:
    """Zeroes 128 KiB of the C stack, by passing that much by value.

    ATen's argument structs have bytes that are never initialised. They could hold an address that
    a builder used just before, and the graph would seem to read that tensor. This makes that rare.
    """
    _LIBC.getpid(_ZEROS)


def _call(function: Any, *args: Any) -> Any:
    status, *values = function(*args)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"cannot read a CUDA graph: {function.__name__} gave {status.name}")
    return values[0] if len(values) == 1 else values


def _nodes(graph: Any) -> Iterator[tuple[Any, Any]]:
    """Each with its kind."""
    _, count = _call(driver.cuGraphGetNodes, graph)
    for node in _call(driver.cuGraphGetNodes, graph, count)[0] if count else []:
        kind = _call(driver.cuGraphNodeGetType, node)
        if kind == _NODE.CU_GRAPH_NODE_TYPE_GRAPH:
            yield from _nodes(_call(driver.cuGraphChildGraphNodeGetGraph, node))
        else:
            yield kind, node


def _is_nccl_s_callback(kind: Any, node: Any) -> bool:
    """It hands a collective to NCCL's proxy thread. The kernel beside it has the addresses."""
    if kind != _NODE.CU_GRAPH_NODE_TYPE_HOST:
        return False
    function = int(_call(driver.cuGraphHostNodeGetParams, node).fn)
    found = (ctypes.c_char_p * 4)()  # A Dl_info, which begins with the file's name.
    _LIBC.dladdr(ctypes.c_void_p(function), found)
    return b"libnccl" in (found[0] or b"")


def _fill(fill: Any) -> Launch:
    frozen = {"the value": str(fill.value), "the length": str(fill.width)}
    return Launch("memset", frozenset({int(fill.dst)}), False, frozen)


def _copy(copy: Any) -> Launch:
    host = driver.CUmemorytype.CU_MEMORYTYPE_HOST
    source = copy.srcHost if copy.srcMemoryType == host else copy.srcDevice
    target = copy.dstHost if copy.dstMemoryType == host else copy.dstDevice
    addresses = {int(source) + copy.srcXInBytes, int(target) + copy.dstXInBytes}
    return Launch("memcpy", frozenset(addresses), True, {"the length": str(copy.WidthInBytes)})


def _symbol(node: Any) -> bytes:
    name_of = driver.cuFuncGetName if int(node.func) else driver.cuKernelGetName
    symbol: bytes = _call(name_of, node.func if int(node.func) else node.kern)
    return symbol


def _arguments(node: Any) -> list[bytes]:
    """One that the driver does not give is empty."""
    if int(node.func):
        handle, parameter = node.func, driver.cuFuncGetParamInfo
    else:
        handle, parameter = node.kern, driver.cuKernelGetParamInfo
    arguments: list[bytes] = []
    if table := int(node.kernelParams):
        while (found := parameter(handle, len(arguments)))[0] == driver.CUresult.CUDA_SUCCESS:
            arguments.append(ctypes.string_at(_word(table, len(arguments)), found[2]))
    elif extra := int(node.extra):
        arguments.append(_packed_arguments(extra))
    elif parameter(handle, 0)[0] == driver.CUresult.CUDA_SUCCESS:
        arguments.append(b"")
    return arguments


def _kernel(node: Any) -> Launch:
    name, arguments = kernel_name(_symbol(node).decode()), _arguments(node)
    filled = [d for d in arguments if len(d) <= _LARGEST_FILLED or not name.startswith(_ATEN)]
    frozen: dict[str, str | bytes] = {
        "the grid": str((node.gridDimX, node.gridDimY, node.gridDimZ)),
        "the block": str((node.blockDimX, node.blockDimY, node.blockDimZ)),
        # Triton's specializations of a kernel share a name, so only the handle tells them apart.
        VARIANT: f"{int(node.func) or int(node.kern):#x}",
        "the shared memory": str(node.sharedMemBytes),
    }
    for number, data in enumerate(arguments, 1):
        # After a count, ATen passes structs that can hold the same rubbish twice in a row.
        if not name.startswith(_ATEN) or (number == 1 and len(data) in (4, 8)):
            frozen[f"argument {number}"] = data
    words = _words(arguments)
    return Launch(name, words, False, frozen, words - _words(filled), readable=all(arguments))


def _words(arguments: list[bytes]) -> frozenset[int]:
    return frozenset(
        w for data in arguments for w in struct.unpack_from(f"{len(data) // 8}Q", data)
    )


def _packed_arguments(extra: int) -> bytes:
    """cuBLAS hands over its arguments as one buffer, described by pairs of key and value."""
    pairs = ((_word(extra, index), index + 1) for index in range(0, _MOST_EXTRA_WORDS, 2))
    given = itertools.takewhile(lambda pair: pair[0] != _LAUNCH_PARAM_END, pairs)
    settings = {key: _word(extra, index) for key, index in given}
    buffer, size = (
        settings.get(_LAUNCH_PARAM_BUFFER_POINTER),
        settings.get(_LAUNCH_PARAM_BUFFER_SIZE),
    )
    return ctypes.string_at(buffer, _word(size, 0)) if buffer and size else b""


def _word(table: int, index: int) -> int:
    return ctypes.c_uint64.from_address(table + 8 * index).value


def kernel_name(symbol: str) -> str:
    """The qualified name in a C++ symbol, without its pages of template arguments."""
    parts = []
    rest = re.sub(r"^_ZN?", "", symbol)
    while rest != symbol and (size := re.match(r"L?(\d+)", rest)):
        end = size.end() + int(size[1])
        parts.append(rest[size.end() : end])
        rest = rest[end:]
    return "::".join(part for part in parts if not part.startswith("_GLOBAL__N")) or symbol
