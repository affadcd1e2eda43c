"""A CUDA graph that can say which addresses its kernels and copies hold."""

import ctypes
import itertools
import re
import struct
import warnings
import zlib
from typing import Any, Self

import torch
from cuda.bindings import driver

from harness.graphs import Launch

_NODE = driver.CUgraphNodeType
_LAUNCH_PARAM_END, _LAUNCH_PARAM_BUFFER_POINTER, _LAUNCH_PARAM_BUFFER_SIZE = 0, 1, 2
_MOST_EXTRA_WORDS = 16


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
        self.instantiate()

    def launches(self) -> list[Launch]:
        return _launches(driver.CUgraph(self.raw_cuda_graph()))


class _Zeros(ctypes.Structure):
    _fields_ = [("words", ctypes.c_uint64 * (16 << 10))]


def scrub_stack() -> None:
    """Zeroes 128 KiB of the C stack, by passing that much by value.

    ATen's argument structs have bytes that are never initialised. They could hold an address that
    a builder used just before, and the graph would seem to read that tensor.
    """
    ctypes.CDLL(None).getpid(_Zeros())


def _call(function: Any, *args: Any) -> Any:
    status, *values = function(*args)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"cannot read a CUDA graph: {function.__name__} gave {status.name}")
    return values[0] if len(values) == 1 else values


def _launches(graph: Any) -> list[Launch]:
    _, count = _call(driver.cuGraphGetNodes, graph)
    launches = []
    for node in _call(driver.cuGraphGetNodes, graph, count)[0] if count else []:
        kind = _call(driver.cuGraphNodeGetType, node)
        if kind == _NODE.CU_GRAPH_NODE_TYPE_KERNEL:
            launches.append(_kernel(_call(driver.cuGraphKernelNodeGetParams, node)))
        elif kind == _NODE.CU_GRAPH_NODE_TYPE_MEMCPY:
            launches.append(_copy(_call(driver.cuGraphMemcpyNodeGetParams, node)))
        elif kind == _NODE.CU_GRAPH_NODE_TYPE_MEMSET:
            launches.append(_fill(_call(driver.cuGraphMemsetNodeGetParams, node)))
        elif kind == _NODE.CU_GRAPH_NODE_TYPE_GRAPH:
            launches += _launches(_call(driver.cuGraphChildGraphNodeGetGraph, node))
    return launches


def _fill(fill: Any) -> Launch:
    frozen = {"the value": str(fill.value), "the length": str(fill.width)}
    return Launch("memset", frozenset({int(fill.dst)}), False, frozen)


def _copy(copy: Any) -> Launch:
    host = driver.CUmemorytype.CU_MEMORYTYPE_HOST
    source = copy.srcHost if copy.srcMemoryType == host else copy.srcDevice
    target = copy.dstHost if copy.dstMemoryType == host else copy.dstDevice
    addresses = {int(source) + copy.srcXInBytes, int(target) + copy.dstXInBytes}
    return Launch("memcpy", frozenset(addresses), True, {"the length": str(copy.WidthInBytes)})


def _kernel(node: Any) -> Launch:
    if int(node.func):
        handle, name_of, parameter = node.func, driver.cuFuncGetName, driver.cuFuncGetParamInfo
    else:
        handle, name_of, parameter = node.kern, driver.cuKernelGetName, driver.cuKernelGetParamInfo
    arguments: list[bytes] = []
    if table := int(node.kernelParams):
        while (found := parameter(handle, len(arguments)))[0] == driver.CUresult.CUDA_SUCCESS:
            arguments.append(ctypes.string_at(_word(table, len(arguments)), found[2]))
    elif extra := int(node.extra):
        arguments.append(_packed_arguments(extra))
    words = {word for data in arguments for word in struct.unpack_from(f"{len(data) // 8}Q", data)}
    symbol = _call(name_of, handle)
    name = kernel_name(symbol.decode())
    if not any(arguments):
        warnings.warn(f"cgcheck found no arguments of the kernel {name}", stacklevel=1)
    frozen: dict[str, str | bytes] = {
        "the grid": str((node.gridDimX, node.gridDimY, node.gridDimZ)),
        "the block": str((node.blockDimX, node.blockDimY, node.blockDimZ)),
        "the variant": f"{zlib.crc32(symbol):08x}",
    }
    for number, data in enumerate(arguments, 1):
        # ATen's structs are largely uninitialised, and can hold the same rubbish twice in a row.
        if len(data) <= 8 or not name.startswith("at::"):
            frozen[f"argument {number}"] = data
    return Launch(name, frozenset(words), False, frozen)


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
