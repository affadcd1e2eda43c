"""vLLM's model of a config, built without weights, and what its layers are like."""

import functools
import inspect
import itertools
import math
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode
from vllm import distributed
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backends.registry import AttentionBackendEnum, MambaAttentionBackendEnum
from vllm.v1.worker.workspace import init_workspace_manager

from cgcheck.core.errors import BadInput
from cgcheck.core.spec import GraphSupport, ModelKind, least_support
from cgcheck.engine.hooks import table as hooks
from cgcheck.engine.inspect.patches import new_tensors_hold
from cgcheck.engine.models.loading import model_arguments
from cgcheck.engine.observe.backends import declared_support

_NOT_GEOMETRY = (
    *("training", "hidden_size", "embed_dim", "max_position"),
    *("prefix", "idx", "layer_index", "layer_id", "layer_num"),
)
"""Parts of the names of attributes that shrinking changes, or that number a layer."""
_DECLARATIONS = {"get_cudagraph_support", "_cudagraph_support"}
_SMALL = 1 << 16
_SET_DATA = inspect.getattr_static(torch.Tensor, "data").__set__


class Serving(NamedTuple):
    dtype: str
    cache_dtype: str
    scratch: Path
    moe_backend: str = "triton"
    runner: str = "auto"
    backend: str | None = None


class Skeleton:
    def __init__(
        self, folder: Path, serving: Serving, with_weights: bool = False, images: bool = False
    ) -> None:
        self.config = config = _configured(folder, serving, images)
        self.text = config.model_config.hf_text_config
        config.device_config.device = torch.device("cpu" if with_weights else "meta")
        with set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype):
            _become_the_only_rank(serving.scratch)
            _selected()
            init_workspace_manager(torch.device("meta"))  # Some layers reserve theirs at once.
            with new_tensors_hold(torch.nan) if with_weights else _WithoutMatrices():
                self.module = initialize_model(config)
            if with_weights:
                get_model_loader(config.load_config).load_weights(self.module, config.model_config)
        modules = config.compilation_config.static_forward_context
        self.cache_users = {n: m for n, m in modules.items() if isinstance(m, AttentionLayerBase)}
        if not self.cache_users:
            raise BadInput("it has no layer that an attention or recurrent backend runs")
        self._backends = {layer.get_attn_backend() for layer in self.cache_users.values()}

    def load_on_the_gpu(self) -> None:
        """Once more and in earnest, which shows whether the kernels that prepare weights run."""
        config = self.config
        config.device_config.device = torch.device(current_platform.device_type)
        config.compilation_config.static_forward_context.clear()
        init_workspace_manager(config.device_config.device)
        with set_current_vllm_config(config):
            get_model_loader(config.load_config).load_model(config, config.model_config)
        torch.accelerator.synchronize()

    @property
    def kind(self) -> ModelKind:
        pooling = self.config.model_config.runner_type == "pooling"
        whole = not self.config.scheduler_config.enable_chunked_prefill
        types = {getattr(layer, "attn_type", "") for layer in self.cache_users.values()}
        if "encoder_decoder" in types:
            return ModelKind("encoder_decoder", whole_prompts=True)
        if not pooling and (whole or types == {"encoder_only"}):
            raise BadInput("its prompts attend in both directions, so nothing judges its decodes")
        if hasattr(self.module, "get_text_features"):
            raise BadInput("it is a dual encoder of texts and images, and those are not checked")
        pairs = "token_type_ids" in inspect.signature(self.module.forward).parameters
        pairs = pooling and pairs and getattr(self.text, "type_vocab_size", 0) > 1
        encodes = pooling and "encoder_only" in types
        return ModelKind("encoder_only" if encodes else "decoder", pooling, whole, pairs)

    @property
    def parameters(self) -> int:
        return sum(weight.numel() for weight in self.module.parameters())

    @property
    def unloaded(self) -> list[str]:
        """vLLM's own check lets a linear layer go without its weights."""
        return [name for name, weight in self.module.named_parameters() if weight.isnan().any()]

    @property
    def sparse(self) -> bool:
        return any(backend.is_sparse() for backend in self._backends)

    @property
    def windows(self) -> set[int]:
        stated = (getattr(layer, "sliding_window", None) for layer in self.cache_users.values())
        return set(filter(None, stated))

    @property
    def cache_bytes_a_token(self) -> int:
        """At most: in 16 bits and uncompressed. Recurrent states do not count."""
        users = (layer for layer in self.cache_users.values() if not isinstance(layer, MambaBase))
        return sum(map(_cache_bytes_a_token, users))

    @property
    def state_bytes(self) -> int:
        """At most: in float32."""
        layers = (layer for layer in self.cache_users.values() if isinstance(layer, MambaBase))
        return sum(4 * math.prod(shape) for layer in layers for shape in layer.get_state_shape())

    @property
    def dictated_backends(self) -> tuple[str, ...]:
        """The registered ones that its layers take without asking vLLM's selector.

        If no layer follows the selector, a subclass of the model's own stands for its base.
        """
        follows = any(issubclass(backend, tuple(_selected())) for backend in self._backends)
        own = self._backends - _selected()
        taken = {_member_of(backend) if follows else _nearest_member(backend) for backend in own}
        return tuple(member.name for member in AttentionBackendEnum if member in taken)

    @property
    def attends(self) -> bool:
        """Whether a registered attention backend runs any layer. Qwen4 has only its own."""
        return any(map(_nearest_member, self._backends))

    @property
    def most_support(self) -> GraphSupport:
        """Of the builders that are the model's own, such as that of chunked local attention."""
        registered = {
            member.value for member in (*AttentionBackendEnum, *MambaAttentionBackendEnum)
        }
        own = (b for b in self._backends if ".".join(b.full_cls_name()) not in registered)
        declaring = (b for b in own if _DECLARATIONS & vars(b.get_builder_cls()).keys())
        return least_support(*(declared_support(backend, self.config) for backend in declaring))

    @functools.cached_property
    def kinds(self) -> list[frozenset[object]]:
        """Of each layer. Two are of a kind if they attend alike, and both have experts or none."""
        count = self.config.model_config.get_total_num_hidden_layers()
        lists = [m for m in self.module.modules() if isinstance(m, torch.nn.ModuleList)]
        users = set(self.cache_users.values())
        # Some models make two layers of each that their config counts.
        holders = (found for found in lists if users and users <= set(found.modules()))
        layers = next(itertools.chain((m for m in lists if len(m) == count), holders), None)
        if layers is None:
            raise BadInput(f"vLLM's model has no list of {count} layers")
        return [frozenset(self._traits(*numbered)) for numbered in enumerate(layers)]

    def _traits(self, number: int, layer: torch.nn.Module) -> Iterator[object]:
        # vLLM keeps the attention of a Transformers model outside its layers.
        users = [m for name, m in self.cache_users.items() if str(number) in name.split(".")]
        for module in (*layer.modules(), *users):
            if hasattr(module, "w13_weight"):
                yield "experts"
            holds_one = module is not layer and any(child in users for child in module.children())
            if holds_one or module in users or hasattr(module, "is_causal"):
                yield from _geometry(module)
                yield from _geometry(getattr(module, "impl", None))


class _WithoutMatrices(TorchFunctionMode):
    """Only large tensors go to the meta device: some models read small ones as they are built."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function in (torch.empty, torch.zeros) and not kwargs.get("pin_memory"):
            unreal = function(*args, **kwargs | {"device": "meta"})
            if unreal.dim() > 1 and unreal.numel() > _SMALL:
                return unreal
        if function is torch.arange and kwargs.get("dtype") == torch.float32 and len(args) == 1:
            args = (min(args[0], _SMALL),)  # A table of a million positions takes seconds.
        if function == _SET_DATA and args[0].is_meta != args[1].is_meta:
            # A small weight is made a part of a large one, as in a sparse model's indexer.
            args = args[0], torch.empty_like(args[1], device=args[0].device)
        return function(*args, **kwargs)


def _member_of(backend: type) -> Any:
    """That of vLLM's registry of attention backends, or None."""
    path = f"{backend.__module__}.{backend.__qualname__}"
    return next((member for member in AttentionBackendEnum if member.value == path), None)


def _nearest_member(backend: type) -> Any:
    return next(filter(None, map(_member_of, backend.__mro__)), None)


def _cache_bytes_a_token(layer: Any) -> int:
    """A latent cache has no values beside its keys, and a compressor keeps its state in float32."""
    keys = getattr(layer, "head_size", 0) or getattr(layer, "head_dim", 0)
    values = getattr(layer, "num_kv_heads", 1) * (keys + getattr(layer, "head_size_v", 0))
    return int(2 * values + 4 * getattr(layer, "state_dim", 0))


def _geometry(owner: object) -> Iterator[object]:
    """Floats are left out, as some models work one out of the layer's number."""
    for key, value in getattr(owner, "__dict__", {}).items():
        ignored = key.startswith("_") or any(part in key for part in _NOT_GEOMETRY)
        if isinstance(value, int | str | None) and not ignored:
            names_a_layer = isinstance(value, str) and "." in value
            yield type(owner).__name__, key, names_a_layer or value


def _configured(folder: Path, serving: Serving, images: bool) -> Any:
    arguments = EngineArgs(
        **model_arguments(folder, images),
        runner=serving.runner,
        dtype=serving.dtype,
        kv_cache_dtype=serving.cache_dtype,
        attention_backend=serving.backend,
        enforce_eager=True,
        enable_prefix_caching=False,
        max_num_seqs=1,
        kernel_config={"moe_backend": serving.moe_backend},
    )
    model = arguments.create_model_config()
    if getattr(model, "is_diffusion", False):
        raise BadInput("it is a diffusion model, and those are not checked")
    if not model.is_chunked_prefill_supported:  # A step must then hold the longest prompt.
        longest = min(model.max_model_len, _SMALL)
        arguments.max_model_len = arguments.max_num_batched_tokens = longest
    return arguments.create_engine_config()


@functools.cache
def _selected() -> set[type]:
    """The backends that vLLM's selector gives from the first call on."""
    backends: set[type] = set()
    hooks.SELECTOR.after(lambda backend, *_: backends.add(backend))
    return backends


def _become_the_only_rank(scratch: Path) -> None:
    if not distributed.model_parallel_is_initialized():
        store = Path(tempfile.mkdtemp(dir=scratch), "store")
        distributed.init_distributed_environment(1, 0, f"file://{store}", 0, "gloo")
        distributed.ensure_model_parallel_initialized(1, 1)
