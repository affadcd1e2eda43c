"""The patches of vLLM that let cgcheck start an engine cheaply, and drive it."""

import contextlib
import gc
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from vllm.v1.worker.gpu import model_runner

from cgcheck.core.spec import Setup
from cgcheck.engine import older_vllm
from cgcheck.engine.drive.images import stand_in_for_the_encoder
from cgcheck.engine.observe.backends import choices_of
from cgcheck.engine.observe.patches import DISPATCH, drafter_modules
from cgcheck.engine.patching import after, around, before
from cgcheck.process.channel import Channel


def install(setup: Setup, channel: Channel, take_over: Callable[[Any], None]) -> None:
    """`take_over` gets the runner once its models are loaded, before any backend starts."""
    runner = model_runner.GPUModelRunner
    before(runner, "initialize_kv_cache", lambda started, *_: take_over(started))
    after(runner, "initialize_kv_cache", lambda _, made, *args: channel.send(choices_of(made)))
    if setup.ranks.decode_context > 1:
        before(runner, "capture_model", lambda started, *_: _decode_once(started))
    # These tell a failed capture from other failures of the start.
    before(runner, "capture_model", lambda *_: channel.enter("capture", "capturing graphs"))
    after(runner, "capture_model", lambda *_: channel.enter("start", "warming up"))
    # Nothing is sampled, and its kernels are slow to compile and crash Triton's interpreter.
    around(runner, "_dummy_sampler_run")(lambda *args, **kwargs: None)
    after(runner, "load_model", lambda *_: _route_with_cublas())
    before(runner, "initialize_kv_cache", lambda *_: _mix_streams_unsplit())
    _size_the_cache(setup)
    if setup.images:
        stand_in_for_the_encoder(setup.limits.cache_tokens)
    older_vllm.skip_kernel_warm_up()


def once_loaded(change: Callable[[Any], None]) -> None:
    """`change` gets the runner before its model is compiled."""
    after(model_runner.GPUModelRunner, "load_model", lambda _, runner, *args: change(runner))


def force_eager_steps(runner: Any, forced: Callable[[], bool]) -> None:
    """Lets an engine with graphs repeat its steps without them."""

    def dispatch(original: Any, *args: Any, need_eager: bool = False, **kwargs: Any) -> Any:
        return original(*args, need_eager=need_eager or forced(), **kwargs)

    for module in (model_runner, *drafter_modules(runner.speculator)):
        around(module, DISPATCH)(dispatch)


@contextlib.contextmanager
def imports_stay_frozen() -> Iterator[None]:
    """vLLM thaws the heap twice as it starts, and then walks and copies the launcher's pages.

    Its ten collections would also walk what the config and the model have imported.
    """
    freeze = gc.freeze
    freeze()
    once_loaded(lambda _: freeze())
    with mock.patch.object(gc, "freeze"), mock.patch.object(gc, "unfreeze"):
        yield
    gc.freeze()


def _decode_once(runner: Any) -> None:
    """Attention to a shared context takes a workspace, whose size the end of the capture locks.

    A server has decoded by then, in the warm-up that is skipped here, or in a FULL capture.
    """
    if runner.cudagraph_manager.cudagraph_mode.name == "PIECEWISE":
        runner._dummy_run(runner.decode_query_len, uniform_decode=True, context_len=1)


def _route_with_cublas() -> None:
    """For each batch of up to 16 tokens, a router would compile a kernel that no cache keeps."""
    routers = sys.modules.get("vllm.model_executor.layers.fused_moe.router.gate_linear")
    if routers and hasattr(routers.GateLinear, "LL_BF16_MAX_TOKENS"):
        routers.GateLinear.LL_BF16_MAX_TOKENS = 0
        warm_up = vars(sys.modules["vllm.model_executor.warmup.kernel_warmup"])
        warm_up["_warmup_ll_bf16_router_gemm"] = lambda model: None


def _mix_streams_unsplit() -> None:
    """DeepSeek V4's mixer of residual streams would build two kernels for each number of splits."""
    if mixers := sys.modules.get("vllm.model_executor.kernels.mhc.warmup"):
        vars(mixers)["compute_num_split"] = lambda *_: 1


def _size_the_cache(setup: Setup) -> None:
    """Only now is it known how many cache groups there are, and how large their blocks."""

    def configure(config: Any, groups: Any) -> None:
        # A request has a partial block or a state, room to draft, and a state for each draft.
        spare = setup.limits.max_num_seqs * (2 + setup.drafts)
        blocks = (
            math.ceil(setup.limits.cache_tokens / older_vllm.block_size(g)) + spare for g in groups
        )
        config.cache_config.num_gpu_blocks_override = 1 + sum(blocks)

    older_vllm.before_sizing_the_cache(configure)
