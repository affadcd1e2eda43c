"""Every patch of vLLM, PyTorch and Triton that emulation needs. They precede vLLM's import."""

import contextlib
import dataclasses
import functools
import importlib
import operator
from collections.abc import Iterator
from typing import Any
from unittest import mock

import numpy
import torch

from cgcheck.engine.emulation import libdevice
from cgcheck.engine.hooks import table as hooks
from cgcheck.graphs import tape
from cgcheck.graphs.tape import Tape
from cgcheck.graphs.tape_memory import note_result, on_host
from cgcheck.process.channel import Channel

_torch: Any = torch


def install() -> None:
    _index_with_scalars()
    _patch_the_language_once_a_launch()
    _skip_unused_overflow_checks()
    _index_rows_of_nan()
    _remember_numpy_types()
    _remember_block_types()
    _give_launches_stack_room()
    _count_programs()
    _record_triton_launches()
    libdevice.install()
    _use_the_emulated_platform()
    _use_tapes_as_graphs()
    _refuse_copies_to_the_host()
    if hooks.GPU_WARM_UP.exists():
        hooks.GPU_WARM_UP.returns(None)
    for stand_ins in ("experts", "kernels"):
        importlib.import_module(f"cgcheck.engine.emulation.{stand_ins}").install()


def _index_with_scalars() -> None:

    def patch_tensor(_: None, tensor: Any, scope: Any) -> None:
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    hooks.INTERPRETER_TENSOR.after(patch_tensor)


def _patch_the_language_once_a_launch() -> None:
    patched: set[int] = set()
    hooks.INTERPRETER_LAUNCH.before(lambda *_: patched.clear())

    @hooks.INTERPRETER_LANGUAGE.around
    def patch_once(original: Any, function: Any) -> Any:
        if id(function.__globals__) in patched:
            return None
        patched.add(id(function.__globals__))
        return original(function)


def _skip_unused_overflow_checks() -> None:
    options = hooks.INTERPRETER_OPTIONS.original()
    hooks.INTERPRETER_OPTIONS.replace(dataclasses.replace(options, sanitize_overflow=False))


def _index_rows_of_nan() -> None:

    @hooks.INTERPRETER_MIN_MAX.around
    def reduce(original: Any, *args: Any, idx_reduce_op: Any = None, **kwargs: Any) -> Any:
        def index(values: Any, axis: int | None, keepdims: bool) -> Any:
            empty = numpy.isnan(values).all(axis, keepdims=True)
            return idx_reduce_op(numpy.where(empty, 0, values), axis=axis, keepdims=keepdims)

        return original(*args, idx_reduce_op=idx_reduce_op and index, **kwargs)


def _remember_numpy_types() -> None:
    of_scalar = functools.cache(original := hooks.NUMPY_TYPE.original())
    hooks.NUMPY_TYPE.replace(
        lambda kind: original(kind) if kind.scalar.is_ptr() else of_scalar(kind.scalar)
    )


def _remember_block_types() -> None:
    make_type, make_tensor = hooks.BLOCK_TYPE.original(), hooks.TRITON_TENSOR.original()
    types: dict[object, dict[str, Any]] = {}
    tensors: dict[object, dict[str, Any]] = {}

    def init_type(made: Any, element_ty: Any, shape: Any) -> None:
        if (key := (element_ty.name, *map(operator.index, shape))) not in types:
            make_type(made, element_ty, shape)
            types[key] = vars(made)
        made.__dict__ = types[key] | {"element_ty": element_ty}

    def init_tensor(made: Any, handle: Any, type: Any) -> None:
        if (key := type.name) not in tensors:
            make_tensor(made, None, type)
            tensors[key] = vars(made)
        made.__dict__ = tensors[key] | {"handle": handle, "type": type, "dtype": type.scalar}

    hooks.BLOCK_TYPE.replace(init_type)
    hooks.TRITON_TENSOR.replace(init_tensor)


def _give_launches_stack_room() -> None:
    """CPython maps and unmaps memory at every call that crosses a chunk of its frame stack.

    A frame just over a power of two gets a chunk of twice that, with room for a kernel's calls.
    """
    launch = hooks.INTERPRETER_LAUNCH.original()

    def launch_with_room(*args: Any, **kwargs: Any) -> Any:
        return launch(*args, **kwargs)

    launch_with_room.__code__ = launch_with_room.__code__.replace(co_stacksize=1 << 15)
    hooks.INTERPRETER_LAUNCH.replace(launch_with_room)


def _count_programs() -> None:

    def count(*_: Any) -> None:
        Channel.progress += 1

    hooks.PROGRAM.before(count)


@contextlib.contextmanager
def forwards_skip_their_kernels() -> Iterator[None]:
    """For an engine's start, most of which they take. Nothing reads the rows of a warm-up.

    Those of each mode's smallest graph still run: a made-up batch can crash a kernel, or spoil the
    cache.
    """
    from vllm.forward_context import is_forward_context_available

    launch, replay = hooks.INTERPRETER_LAUNCH.original(), Tape.replay
    capture_all = hooks.CAPTURE_ALL.original()
    replaying: list[Tape] = []
    smallest = False

    def maybe_launch(*args: Any, **kwargs: Any) -> Any:
        skipped = not smallest and (replaying or is_forward_context_available())
        return None if skipped else launch(*args, **kwargs)

    def capture(manager: Any, create_forward: Any, *args: Any, **kwargs: Any) -> None:
        nonlocal smallest

        def create(graph: Any, *args: Any, **kwargs: Any) -> Any:
            nonlocal smallest
            sizes = (each.num_tokens for each in manager._capture_descs[graph.cg_mode])
            smallest = graph.num_tokens == min(sizes)
            return create_forward(graph, *args, **kwargs)

        capture_all(manager, create, *args, **kwargs)
        smallest = False

    def noted_replay(graph: Tape) -> None:
        replaying.append(graph)
        replay(graph)
        replaying.pop()

    with (
        hooks.INTERPRETER_LAUNCH.replace(maybe_launch),
        mock.patch.object(Tape, "replay", noted_replay),
        hooks.CAPTURE_ALL.replace(capture),
    ):
        yield


def _record_triton_launches() -> None:

    @hooks.TRITON_RUN.around
    def run(original: Any, kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        # The interpreter would let a grid function change the kernel's arguments.
        if callable(grid):
            grid = grid({**dict(zip(kernel.arg_names, args, strict=False)), **kwargs})
        if Tape.recording is None or warmup:
            return original(kernel, *args, grid=grid, warmup=warmup, **kwargs)
        kwargs |= {"grid": tuple(map(int, grid)), "warmup": False}
        Tape.recording.record(kernel.fn.__name__, original, (kernel, *args), kwargs)
        return None


def _use_the_emulated_platform() -> None:
    """vLLM's CPU backend brings the stand-ins for streams, events and pinned memory."""
    importlib.import_module("vllm.platforms")
    from cgcheck.engine.emulation.platform import CAPABILITY, EmulatedPlatform

    hooks.PLATFORM.replace(EmulatedPlatform())
    if hooks.PIN_MEMORY.exists():
        hooks.PIN_MEMORY.replace(False)
    importlib.import_module("vllm.v1.worker.cpu.shm")
    hooks.TORCH_CAPABILITY.replace(lambda *args: tuple(CAPABILITY))
    hooks.DEVICE_INDEX.replace(lambda *args: contextlib.nullcontext())


def _use_tapes_as_graphs() -> None:
    hooks.CUDA_GRAPH.replace(Tape)
    hooks.CUDA_CAPTURE.replace(tape.capture)
    hooks.IS_CAPTURING.replace(lambda: Tape.recording is not None)
    # This op is missing without a GPU. A tape holds its tensors, so each can stand for itself.
    _torch.ops._C.weak_ref_tensor = lambda tensor: tensor


def _refuse_copies_to_the_host() -> None:
    for hook in (hooks.TO_LIST, hooks.TO_NUMPY, hooks.TO_CPU):

        def guarded(tensor: Any, *args: Any, _name: str = hook.name, **kwargs: Any) -> Any:
            if Tape.recording is not None and not on_host(tensor):
                tape.refuse_sync(f"Tensor.{_name}()")
            return getattr(torch._C.TensorBase, _name)(tensor, *args, **kwargs)

        hook.replace(guarded)
    hooks.DP_METADATA.before(lambda *args: note_result(args[-1], of_host_tensors=True))
