"""The patches of vLLM that let cgcheck start an engine cheaply, and drive it."""

import contextlib
import gc
import inspect
import math
from collections.abc import Callable, Iterator
from typing import Any

from vllm.v1.worker.gpu import model_runner

from cgcheck.core.spec import ForcedMode, Setup
from cgcheck.engine import older_vllm
from cgcheck.engine.drive.images import budget_the_encoder, stand_in_for_the_encoder
from cgcheck.engine.hooks import table as hooks
from cgcheck.engine.hooks.hook import Hook
from cgcheck.engine.observe.backends import choices_of
from cgcheck.engine.observe.patches import drafter_modules
from cgcheck.process.channel import Channel

_FOR_DECODE_GRAPHS = {"uniform_token_count", "max_query_len"}


def install(setup: Setup, channel: Channel, take_over: Callable[[Any], None]) -> None:
    """`take_over` gets the runner once its models are loaded, before any backend starts."""
    hooks.INITIALIZE_KV_CACHE.before(lambda runner, *_: take_over(runner))
    hooks.INITIALIZE_KV_CACHE.after(lambda _, runner, *args: channel.send(choices_of(runner)))
    if setup.ranks.decode_context > 1:
        hooks.CAPTURE_MODEL.before(lambda runner, *_: _decode_once(runner))
    hooks.CAPTURE_MODEL.before(lambda *_: channel.enter("capture", "capturing graphs"))
    hooks.CAPTURE_MODEL.after(lambda *_: channel.enter("start", "warming up"))
    hooks.DUMMY_SAMPLER.returns(None)
    hooks.LOAD_MODEL.after(lambda *_: _route_with_cublas())
    hooks.INITIALIZE_KV_CACHE.before(lambda *_: _mix_streams_unsplit())
    _size_the_cache(setup)
    if setup.images or setup.kind.has_audio:
        budget_the_encoder(setup.limits.cache_tokens)
        if not setup.tower:
            stand_in_for_the_encoder()
    skip_kernel_warm_up()


def skip_kernel_warm_up() -> None:
    """The extensible KV cache has these run whatever the options say, to measure memory."""
    for hook in filter(Hook.exists, (hooks.KERNEL_WARM_UP, hooks.SIZING_WARM_UP)):
        hook.returns(None)


def once_loaded(change: Callable[[Any], None]) -> None:
    """`change` gets the runner before its model is compiled."""
    hooks.LOAD_MODEL.after(lambda _, runner, *args: change(runner))


def force_modes(runner: Any, forced: Callable[[], ForcedMode | None]) -> None:
    """Lets an engine with graphs run steps without them, or without its decode graphs.

    A decode also takes a piecewise graph on a server, if another DP rank has a mixed batch.
    """

    def dispatch(original: Any, *args: Any, **kwargs: Any) -> Any:
        if (mode := forced()) == "eager":
            kwargs["need_eager"] = True
        elif mode:
            call = inspect.signature(original).bind(*args, **kwargs)
            call.arguments.update(dict.fromkeys(call.arguments.keys() & _FOR_DECODE_GRAPHS))
            args, kwargs = call.args, call.kwargs
        return original(*args, **kwargs)

    for module in (model_runner, *drafter_modules(runner.speculator)):
        hooks.DISPATCH.around(dispatch, on=module)


@contextlib.contextmanager
def imports_stay_frozen() -> Iterator[None]:
    """Keeps vLLM's collections from walking what the launcher, the config and the model import."""
    freeze = gc.freeze
    freeze()
    once_loaded(lambda _: freeze())
    with hooks.GC_FREEZE.returns(None), hooks.GC_UNFREEZE.returns(None):
        yield
    gc.freeze()


def _decode_once(runner: Any) -> None:
    """Attention to a shared context takes a workspace, whose size the end of the capture locks.

    A server has decoded by then, in the warm-up that is skipped here, or in a FULL capture.
    """
    if runner.cudagraph_manager.cudagraph_mode.name == "PIECEWISE":
        runner._dummy_run(runner.decode_query_len, uniform_decode=True, context_len=1)


def _route_with_cublas() -> None:
    if hooks.SMALL_ROUTER_LIMIT.is_loaded():
        hooks.SMALL_ROUTER_LIMIT.replace(0)
        if hooks.SMALL_ROUTER_WARM_UP.is_loaded():
            hooks.SMALL_ROUTER_WARM_UP.returns(None)


def _mix_streams_unsplit() -> None:
    if hooks.MIXER_SPLITS.is_loaded():
        hooks.MIXER_SPLITS.replace(lambda *_: 1)


def _size_the_cache(setup: Setup) -> None:
    def configure(config: Any, groups: Any) -> None:
        # A request has a partial block or a state, room to draft, and a state for each draft.
        spare = setup.limits.max_num_seqs * (2 + setup.drafts)
        blocks = (_blocks(group, setup, config) + spare for group in groups)
        config.cache_config.num_gpu_blocks_override = 1 + sum(blocks)

    older_vllm.before_sizing_the_cache(configure)
    if hooks.MEASURE_KV_CACHE.exists():
        hooks.MEASURE_KV_CACHE.replace(lambda cache, *args, **kwargs: cache.capacity_blocks)


def _blocks(group: Any, setup: Setup, config: Any) -> int:
    """The option `max_model_len` may go beyond the setup's limits, and vLLM wants room for it."""
    blocks = math.ceil(setup.limits.cache_tokens / older_vllm.block_size(group))
    longer = config.model_config.max_model_len > setup.limits.max_model_len
    longer |= setup.kind.has_audio
    return max(blocks, older_vllm.blocks_a_request(group, config)) if longer else blocks
