"""Which backend each layer really runs, and what graphs it declares."""

import itertools
from typing import Any

from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.attention import Attention
from vllm.v1.attention.backend import AttentionMetadataBuilder
from vllm.v1.attention.backends.registry import AttentionBackendEnum, MambaAttentionBackendEnum
from vllm.v1.kv_cache_interface import AttentionSpec, MambaSpec

from cgcheck.core.evidence import Choices
from cgcheck.core.spec import GraphSupport
from cgcheck.engine import older_vllm
from cgcheck.engine.kernels import compiler_of, kernels_taken


def layer_backends(runner: Any, name: str, recurrent: bool) -> dict[str, str]:
    """Of the recurrent layers, or of the others. `name` is the backend that was asked for."""
    registry = MambaAttentionBackendEnum if recurrent else AttentionBackendEnum
    wanted = registry[name].get_class()
    registered = {member.value: member.name for member in registry}
    modules = runner.compilation_config.static_forward_context
    found = {}
    for group in all_groups(runner):
        if isinstance(group.kv_cache_spec, MambaSpec) != recurrent:
            continue
        # vLLM wraps a backend in subclasses, and one registered backend may extend another.
        bases = (
            name if cls is wanted else registered.get(_path(cls)) for cls in group.backend.__mro__
        )
        backend = next(filter(None, bases), _path(group.backend))
        for layer in group.layer_names:
            if backend == _backend_of_the_drafter(layer, runner, group) != name:
                continue
            if backend != name and not recurrent and _has_no_choice(modules[layer], wanted, runner):
                continue
            stranger = _stranger(group, modules[layer]) if backend == name else None
            found[layer] = _path(type(stranger)) if stranger else backend
    return found


def choices_of(runner: Any) -> Choices:
    """Of an engine whose metadata builders have been made."""
    layers = runner.compilation_config.static_forward_context.values()
    windows = {layer.sliding_window for layer in layers if isinstance(layer, Attention)}
    window = windows.pop() if len(windows) == 1 else None
    head_size = runner.model_config.get_head_size()
    return Choices(
        kernels_taken(runner),
        _backends_among(runner, AttentionBackendEnum),
        head_size,
        window or 0,
        compiler_of(runner.vllm_config),
        _builders(runner),
        older_vllm.lookahead(runner.vllm_config) > 1,
    )


def encoder_groups(runner: Any) -> list[Any]:
    """The attention groups of a model such as BERT, which have no KV cache."""
    return list(getattr(runner.model_state, "encoder_attn_groups", ()))


def all_groups(runner: Any) -> list[Any]:
    of_drafter = getattr(runner.speculator, "attn_groups", ())
    return list(itertools.chain(*runner.attn_groups, *of_drafter, encoder_groups(runner)))


def _builders(runner: Any) -> tuple[str, ...]:
    """A composite builder holds others."""
    outer = [builder for group in all_groups(runner) for builder in group.metadata_builders]
    held = (value for builder in outer for value in vars(builder).values())
    inner = (value for value in held if isinstance(value, AttentionMetadataBuilder))
    return tuple(sorted({_path(type(builder)) for builder in (*outer, *inner)}))


def recurrent_backends(runner: Any) -> tuple[str, ...]:
    return _backends_among(runner, MambaAttentionBackendEnum)


def _backends_among(runner: Any, registry: Any) -> tuple[str, ...]:
    """The registered ones that the model's layers run, whichever was asked for."""
    registered = {member.value: member.name for member in registry}
    groups = itertools.chain(*runner.attn_groups, encoder_groups(runner))
    bases = (map(registered.get, map(_path, group.backend.__mro__)) for group in groups)
    return tuple(sorted({next(filter(None, names), "") for names in bases} - {""}))


def declared_support(backend: Any, config: Any) -> GraphSupport:
    """What its builder says of this model, before there is a cache."""
    model = config.model_config
    spec = AttentionSpec(
        block_size=config.cache_config.block_size,
        num_kv_heads=model.get_num_kv_heads(config.parallel_config),
        head_size=model.get_head_size(),
        dtype=model.dtype,
    )
    with set_current_vllm_config(config):
        support: GraphSupport = backend.get_builder_cls().get_cudagraph_support(config, spec).name
    return support


def _backend_of_the_drafter(layer: str, runner: Any, group: Any) -> str | None:
    """Of a drafter's layer: the one that it was given, or else an unregistered one of its own."""
    if layer not in getattr(runner.speculator, "draft_attn_layer_names", ()):
        return None
    return getattr(runner.speculative_config.attention_backend, "name", _path(group.backend))


def _has_no_choice(layer: Any, wanted: Any, runner: Any) -> bool:
    """An indexer's cache has its own backend, and so has a layer that vLLM left unpacked."""
    if not hasattr(layer, "impl"):
        return True
    unpacked = getattr(layer, "kv_cache_dtype", "") == "auto" != runner.cache_config.cache_dtype
    return unpacked and not wanted.supports_kv_cache_dtype("auto")


def _stranger(group: Any, layer: Any) -> object:
    """A builder or an implementation that is not the one of the group's backend."""
    if hasattr(layer, "impl") and not isinstance(layer.impl, group.backend.get_impl_cls()):
        return layer.impl
    builder = group.backend.get_builder_cls()
    return next((each for each in group.metadata_builders if not isinstance(each, builder)), None)


def _path(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"
