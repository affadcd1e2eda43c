"""Patches for the tests of `cgcheck watch`."""

import ctypes
import itertools

from .catalogue import patch
from .tools import after, after_triton_build, capturing, change_triton_launch, model_runner


@patch
def graph_gives_nan():
    def spoil(arguments):
        return {"q": arguments["q"] * float("nan")} if capturing() else {}

    change_triton_launch(spoil)


@patch
def metadata_that_cannot_be_walked():
    class Unreadable(dict):
        def items(self):
            return 1 / 0

    after_triton_build(lambda built: setattr(built, "extra", Unreadable()))


@patch
def segfault_after_some_steps():
    builds = itertools.count()
    after_triton_build(lambda _: next(builds) == 30 and ctypes.string_at(0))


@patch
def drawn_weights():
    """Lets a server load a model that has no checkpoint, with `--load-format cgcheck`."""
    import cgcheck.engine.models.loading  # noqa: F401


@patch
def calibrated_kv_scales():
    """As a checkpoint would bring for an fp8 cache."""
    from cgcheck.engine.drive.kv_scales import set_kv_scales

    after(model_runner().GPUModelRunner, "load_model", lambda runner, _: set_kv_scales(runner))


@patch
def ranks_share_a_gpu():
    from vllm.config import ParallelConfig

    ParallelConfig.get_local_gpu_index = lambda *args, **kwargs: 0


@patch
def compiled_code_is_off():
    """As after a wrong fusion: with and without a graph, in every batch."""
    import torch
    from vllm.model_executor.layers.attention import Attention

    forward = Attention.forward

    def off(layer, query, *args, **kwargs):
        return forward(layer, query * (3 if torch.compiler.is_compiling() else 1), *args, **kwargs)

    Attention.forward = off


@patch
def drafter_s_graphs_attend_wrongly():
    from vllm.v1.worker.gpu.spec_decode.autoregressive.speculator import AutoRegressiveSpeculator
    from vllm.v1.worker.gpu.spec_decode.dflash.speculator import DFlashSpeculator

    drafter = []
    for kind in (AutoRegressiveSpeculator, DFlashSpeculator):

        def capture_wrongly(speculator, capture=kind.capture):
            drafter.append(speculator)
            capture(speculator)
            drafter.clear()

        kind.capture = capture_wrongly
    change_triton_launch(lambda a: {"q": -a["q"]} if drafter and capturing() else {})
