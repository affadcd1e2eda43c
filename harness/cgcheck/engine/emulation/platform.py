"""A vLLM platform whose device is the CPU and whose graphs are tapes."""

from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

from vllm.platforms.interface import DeviceCapability, Platform, PlatformEnum
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from cgcheck.core.errors import BrokenRun
from cgcheck.graphs.tape import Tape

CAPABILITY = DeviceCapability(9, 0)
_BACKENDS = (AttentionBackendEnum.TRITON_ATTN, AttentionBackendEnum.TURBOQUANT)
"""Those of vLLM's choice on a GPU that need no compiled CUDA code."""
_RECURRENT_ON_A_GPU_ONLY = frozenset({"GDN_ATTN"})


def _answer(value: Any) -> Any:
    return classmethod(lambda cls, *args, **kwargs: value)


class EmulatedPlatform(Platform):  # type: ignore[misc]
    _enum = PlatformEnum.OOT
    device_name = device_type = "cpu"
    dispatch_key = "CPU"
    dist_backend = "gloo"
    simple_compile_backend = "eager"
    dictatable = frozenset({*_BACKENDS, AttentionBackendEnum.TRITON_ATTN_DIFFKV})
    """The backends that can run here for a model which picks its own."""

    import_kernels = manual_seed_all = set_device = _answer(None)
    check_runner_kv_caches_multi_layer = _answer(None)
    support_static_graph_mode = opaque_attention_op = support_hybrid_kv_cache = _answer(True)
    is_sleep_mode_available = supports_eplb = _answer(True)
    get_punica_wrapper = _answer("vllm.lora.punica_wrapper.punica_gpu.PunicaWrapperGPU")
    is_pin_memory_available = _answer(False)
    get_supported_vit_attn_backends = _answer([*_BACKENDS[:1], AttentionBackendEnum.TORCH_SDPA])
    get_current_memory_usage = _answer(0)
    num_compute_units = _answer(4)
    get_device_name = _answer("emulated")
    get_device_capability = _answer(CAPABILITY)
    graph_pool_handle = _answer((0, 1))
    get_device_communicator_cls = _answer(f"{__package__}.collectives.EmulatedCommunicator")
    get_static_graph_wrapper_cls = _answer("vllm.compilation.cuda_graph.CUDAGraphWrapper")

    @classmethod
    def lacks(cls, recurrent: Iterable[str], fixed_backends: Iterable[str]) -> set[str]:
        """Those of a model's own backends that cannot run here."""
        picked = set(fixed_backends) - {backend.name for backend in cls.dictatable}
        return picked | _RECURRENT_ON_A_GPU_ONLY.intersection(recurrent)

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        vllm_config.parallel_config.worker_cls = "cgcheck.engine.emulation.worker.EmulatedWorker"
        if vllm_config.model_config and vllm_config.model_config.is_mm_prefix_lm:  # As on a GPU.
            vllm_config.scheduler_config.disable_chunked_mm_input = True

    @classmethod
    def get_valid_backends(cls, *args: Any) -> tuple[list[Any], dict[Any, Any]]:
        return [SimpleNamespace(backend=backend) for backend in _BACKENDS], {}

    @classmethod
    def get_attn_backend_cls(cls, selected: Any, attn_selector_config: Any, **more: Any) -> str:
        if attn_selector_config.use_mla:
            raise BrokenRun("latent attention cannot be emulated")
        cache = attn_selector_config.kv_cache_dtype
        takers = (b for b in _BACKENDS if b.get_class().supports_kv_cache_dtype(cache))
        backend, asked = selected or next(takers, _BACKENDS[0]), attn_selector_config._asdict()
        if backend not in cls.dictatable and backend.get_path().startswith("vllm."):
            raise BrokenRun(f"{backend.name} cannot be emulated")
        reasons = backend.get_class().validate_configuration(device_capability=CAPABILITY, **asked)
        if reasons and selected:  # As on a GPU, which may have other backends if none is named.
            raise ValueError(f"{backend.name} is not valid for this configuration: {reasons}")
        return str(backend.get_path())

    @classmethod
    def is_current_stream_capturing(cls) -> bool:
        return Tape.recording is not None
