"""Which backend each layer really runs."""

import itertools
from typing import Any

from vllm.v1.attention.backends.registry import AttentionBackendEnum, MambaAttentionBackendEnum
from vllm.v1.kv_cache_interface import MambaSpec


def layer_backends(runner: Any, name: str, recurrent: bool) -> dict[str, str]:
    """Of the recurrent layers, or of the others. `name` is the backend that was asked for."""
    registry = MambaAttentionBackendEnum if recurrent else AttentionBackendEnum
    wanted = registry[name].get_class()
    registered = {member.value: member.name for member in registry}
    modules = runner.compilation_config.static_forward_context
    of_drafter = getattr(runner.speculator, "attn_groups", ())
    found = {}
    for group in itertools.chain(*runner.attn_groups, *of_drafter):
        if isinstance(group.kv_cache_spec, MambaSpec) != recurrent:
            continue
        # vLLM wraps a backend in subclasses, and one registered backend may extend another.
        bases = (
            name if cls is wanted else registered.get(_path(cls)) for cls in group.backend.__mro__
        )
        backend = next(filter(None, bases), _path(group.backend))
        for layer in group.layer_names:
            stranger = _stranger(group, modules[layer]) if backend == name else None
            found[layer] = _path(type(stranger)) if stranger else backend
    return found


def _stranger(group: Any, layer: Any) -> object:
    """A builder or an implementation that is not the one of the group's backend."""
    if hasattr(layer, "impl") and not isinstance(layer.impl, group.backend.get_impl_cls()):
        return layer.impl
    builder = group.backend.get_builder_cls()
    return next((each for each in group.metadata_builders if not isinstance(each, builder)), None)


def _path(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"
