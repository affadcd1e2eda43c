"""The emulated graph: records ATen ops and Triton launches, and replays them on the same memory.

Like a CUDA graph it freezes addresses, shapes and host values, and capturing changes nothing.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from cgcheck.graphs import Launch
from cgcheck.graphs.tape_memory import note_result, on_host, stand_in

RECORDED_WHOLE = "cgcheck"
"""The namespace of the custom ops that stand in for one kernel."""
aten = torch.ops.aten
_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_SYNCS = (aten._local_scalar_dense, aten.equal, aten.nonzero, aten.masked_select)


class _Entry(NamedTuple):
    name: str
    run: Callable[..., Any]
    args: Any
    kwargs: Any
    outputs: list[Any]


class Tape:
    """Has the methods of `torch.cuda.CUDAGraph` that vLLM calls."""

    recording: ClassVar["Tape | None"] = None

    def __init__(self, keep_graph: bool = False) -> None:
        self._entries: list[_Entry] = []
        self._kept: list[torch.UntypedStorage] = []

    def capture_begin(self, *args: Any, **kwargs: Any) -> None:
        Tape.recording = self
        _RECORDER.__enter__()

    def capture_end(self) -> None:
        Tape.recording = None
        _RECORDER.__exit__(None, None, None)

    def record(
        self, name: str, run: Callable[..., Any], args: Any, kwargs: Any, result: Any = ()
    ) -> None:
        with _disable_current_modes():
            args, kwargs, result = tree_map_only(
                torch.Tensor, lambda tensor: stand_in(tensor, self._kept), (args, kwargs, result)
            )
        self._entries.append(_Entry(name, run, args, kwargs, tree_leaves(result)))

    def replay(self) -> None:
        with torch.inference_mode():
            for entry in self._entries:
                results = tree_leaves(entry.run(*entry.args, **entry.kwargs))
                for output, result in zip(entry.outputs, results, strict=False):
                    if isinstance(output, torch.Tensor) and output.data_ptr() != result.data_ptr():
                        output.copy_(result)

    def reset(self) -> None:
        self._entries, self._kept = [], []

    def launches(self) -> list[Launch]:
        launches = []
        for entry in self._entries:
            tensors = _tensors((entry.args, entry.kwargs))
            addresses = frozenset(tensor.data_ptr() for tensor in tensors)
            launches.append(Launch(entry.name, addresses, True, _frozen(entry)))
        return launches

    def adopt_arguments(self, old: "Tape", is_address: object) -> Iterator[str]:
        """`launches` already has every scalar."""
        return iter(())


def _frozen(entry: _Entry) -> dict[str, str]:
    """An ATen op freezes the shapes of its tensors, and a Triton kernel gets only addresses."""
    if schema := getattr(entry.run, "_schema", None):
        names, values = [parameter.name for parameter in schema.arguments], entry.args
    else:
        names, values = entry.args[0].arg_names, entry.args[1:]

    def describe(tensor: torch.Tensor) -> str:
        return f"{tensor.dtype}{list(tensor.shape) if schema else ''}".removeprefix("torch.")

    given = dict(zip(names, values, strict=False)) | entry.kwargs
    return {name: str(tree_map_only(torch.Tensor, describe, v)) for name, v in given.items()}


@contextlib.contextmanager
def capture(tape: Tape, *args: Any, **kwargs: Any) -> Iterator[None]:
    """Stands in for `torch.cuda.graph`."""
    tape.capture_begin()
    try:
        yield
    finally:
        tape.capture_end()


def refuse_sync(what: object) -> None:
    raise RuntimeError(f"operation not permitted when stream is capturing: {what}")


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


class _Recorder(TorchDispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.namespace not in ("aten", RECORDED_WHOLE):
            # Recording a custom op whole would run its Python again at replay, and hide faults.
            with self:
                return op.redispatch(_CPU, *args, **kwargs)
        if op.has_kernel_for_dispatch_key("CompositeImplicitAutograd"):
            with self:
                return op.decompose(*args, **kwargs)
        if op is aten.lift_fresh.default:  # A constant that Python has just made.
            note_result(args[0], of_host_tensors=True)
        if op.is_view or torch.Tag.inplace_view in op.tags:
            return op(*args, **kwargs)
        if "empty" in op.__name__:
            note_result(result := op(*args, **kwargs).zero_(), of_host_tensors=False)
            return result
        inputs = _tensors((args, kwargs))
        host_only = bool(inputs) and all(map(on_host, inputs))
        if op.overloadpacket in _SYNCS:
            if not host_only:
                refuse_sync(op)
            return op(*args, **kwargs)
        assert Tape.recording is not None
        if op._schema.is_mutable:
            result = _without_effect(op, args, kwargs)
            Tape.recording.record(str(op), op, args, kwargs)
            return result
        result = _with_any_indices(op, args, kwargs, [])
        given = {tensor.untyped_storage().data_ptr() for tensor in inputs}
        for tensor in _tensors(result):
            if tensor.untyped_storage().data_ptr() not in given:
                note_result(tensor, host_only)
        Tape.recording.record(str(op), op, args, kwargs, result)
        return result


def _without_effect(op: Any, args: Any, kwargs: Any) -> Any:
    written = _tensors(
        [
            args[index] if index < len(args) else kwargs.get(parameter.name)
            for index, parameter in enumerate(op._schema.arguments)
            if parameter.alias_info and parameter.alias_info.is_write
        ]
    )
    before = [tensor.clone() for tensor in written]
    result = _with_any_indices(op, args, kwargs, written)
    for tensor, old in zip(written, before, strict=True):
        if tensor.shape == old.shape:
            tensor.copy_(old)
    return result


def _with_any_indices(op: Any, args: Any, kwargs: Any, written: list[torch.Tensor]) -> Any:
    """A GPU reads no index in a capture, and the graph may fill one only when it is replayed."""

    def in_range(tensor: torch.Tensor) -> torch.Tensor:
        is_read = all(tensor is not each for each in written)
        is_index = tensor.dtype in (torch.int32, torch.int64)
        return torch.zeros_like(tensor) if is_read and is_index else tensor

    try:
        return op(*args, **kwargs)
    except (IndexError, RuntimeError):
        args, kwargs = tree_map_only(torch.Tensor, in_range, (args, kwargs))
        return op(*args, **kwargs)


# One for all tapes: a breakable graph ends a capture and begins the next inside a custom op.
_RECORDER = _Recorder()
