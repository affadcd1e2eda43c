"""Every patch of vLLM, PyTorch and Triton that emulation needs. They precede vLLM's import."""

import contextlib
import dataclasses
import functools
import importlib
import operator
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from triton.language import core
from triton.runtime import interpreter

from cgcheck.engine.emulation import libdevice
from cgcheck.engine.patching import after, around, before
from cgcheck.graphs import tape
from cgcheck.graphs.tape import Tape
from cgcheck.graphs.tape_memory import note_result, on_host
from cgcheck.process.channel import Channel

_torch: Any = torch


def install() -> None:
    _index_with_scalars()
    _patch_the_language_once_a_launch()
    _skip_unused_overflow_checks()
    _remember_numpy_types()
    _remember_block_types()
    _give_launches_stack_room()
    _count_programs()
    _record_triton_launches()
    libdevice.install()
    _use_the_emulated_platform()
    _use_tapes_as_graphs()
    _refuse_copies_to_the_host()
    _skip_gpu_warm_up()
    for stand_ins in ("experts", "kernels"):
        importlib.import_module(f"cgcheck.engine.emulation.{stand_ins}").install()


def _index_with_scalars() -> None:
    """The interpreter calls int() on arrays of one element, which NumPy 2.4 refuses."""

    def patch_tensor(_: None, tensor: Any, scope: Any) -> None:
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    after(interpreter, "_patch_lang_tensor", patch_tensor)


def _patch_the_language_once_a_launch() -> None:
    """The interpreter does it at every call of a device function, which takes most of its time."""
    patched: set[int] = set()
    before(interpreter.GridExecutor, "__call__", lambda *_: patched.clear())

    @around(interpreter, "_patch_lang")
    def patch_once(original: Any, function: Any) -> Any:
        if id(function.__globals__) in patched:
            return None
        patched.add(id(function.__globals__))
        return original(function)


def _skip_unused_overflow_checks() -> None:
    """They take a third of the interpreter's time, and assert nothing outside its debug mode."""
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)


def _remember_numpy_types() -> None:
    """The interpreter builds its table of types anew for nearly every operation."""
    original = interpreter._get_np_dtype
    of_scalar = functools.cache(original)
    interpreter._get_np_dtype = lambda kind: (
        original(kind) if kind.scalar.is_ptr() else of_scalar(kind.scalar)
    )


def _remember_block_types() -> None:
    """Each operation describes its result anew, and a description never changes."""
    make_type, make_tensor = core.block_type.__init__, core.tensor.__init__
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

    core.block_type.__init__, core.tensor.__init__ = init_type, init_tensor


def _give_launches_stack_room() -> None:
    """CPython maps and unmaps memory at every call that crosses a chunk of its frame stack.

    A frame just over a power of two gets a chunk of twice that, with room for a kernel's calls.
    """
    launch = interpreter.GridExecutor.__call__

    def launch_with_room(*args: Any, **kwargs: Any) -> Any:
        return launch(*args, **kwargs)

    launch_with_room.__code__ = launch_with_room.__code__.replace(co_stacksize=1 << 15)
    interpreter.GridExecutor.__call__ = launch_with_room


def _count_programs() -> None:
    """A long kernel shows progress, and is not taken for a hang."""

    def count(*_: Any) -> None:
        Channel.progress += 1

    before(interpreter.InterpreterBuilder, "set_grid_idx", count)


@contextlib.contextmanager
def forwards_skip_their_kernels() -> Iterator[None]:
    """For an engine's start, most of which they take. Nothing reads the rows of a warm-up.

    Those of each mode's smallest graph still run: a made-up batch can crash a kernel, or spoil the
    cache.
    """
    from vllm.forward_context import is_forward_context_available
    from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager

    launch, replay = interpreter.GridExecutor.__call__, Tape.replay
    capture_all = CudaGraphManager.capture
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
        mock.patch.object(interpreter.GridExecutor, "__call__", maybe_launch),
        mock.patch.object(Tape, "replay", noted_replay),
        mock.patch.object(CudaGraphManager, "capture", capture),
    ):
        yield


def _record_triton_launches() -> None:
    """During capture a kernel does not run, and its grid and scalars are frozen."""

    @around(interpreter.InterpretedFunction, "run")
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
    platforms: Any = importlib.import_module("vllm.platforms")
    from cgcheck.engine.emulation.platform import CAPABILITY, EmulatedPlatform

    platforms._current_platform = EmulatedPlatform()
    # In older releases, the import of the platform has already settled this.
    vars(importlib.import_module("vllm.utils.torch_utils"))["PIN_MEMORY"] = False
    importlib.import_module("vllm.v1.worker.cpu.shm")
    _torch.cuda.get_device_capability = lambda *args: tuple(CAPABILITY)
    _torch.accelerator.device_index = lambda *args: contextlib.nullcontext()


def _use_tapes_as_graphs() -> None:
    """A tape holds its tensors, so a weak reference to one can be the tensor itself."""
    _torch.cuda.CUDAGraph, _torch.cuda.graph = Tape, tape.capture
    _torch.cuda.is_current_stream_capturing = lambda: Tape.recording is not None
    _torch.ops._C.weak_ref_tensor = lambda tensor: tensor


def _refuse_copies_to_the_host() -> None:
    """On CPU tensors these reach no ATen op, but on a GPU they break a capture."""
    for name in ("tolist", "numpy", "cpu"):

        def guarded(tensor: Any, *args: Any, _name: str = name, **kwargs: Any) -> Any:
            if Tape.recording is not None and not on_host(tensor):
                tape.refuse_sync(f"Tensor.{_name}()")
            return getattr(torch._C.TensorBase, _name)(tensor, *args, **kwargs)

        setattr(torch.Tensor, name, guarded)
    # The ranks' token counts are a tensor of the host that NumPy never sees.
    counts = importlib.import_module("vllm.forward_context").DPMetadata
    before(counts, "make", lambda *args: note_result(args[-1], of_host_tensors=True))


def _skip_gpu_warm_up() -> None:
    """It tunes compiled GPU kernels."""
    worker: Any = importlib.import_module("vllm.v1.worker.gpu_worker")
    worker.kernel_warmup = lambda *args, **kwargs: None
