"""What a scenario's `engine` table or `--engine-arg` changes about a setup."""

import hashlib
import re
from typing import Annotated, Any, Literal

import msgspec
from msgspec.structs import force_setattr, replace

from cgcheck.core.errors import BadInput, Misfit, choose
from cgcheck.core.features import FEATURES, why_unchecked, with_features
from cgcheck.core.limits import Limits
from cgcheck.core.ranks import ranks_of
from cgcheck.core.secrets import hidden
from cgcheck.core.spec import GraphConfig, Setup, merged

RESERVED = (
    *("model", "dtype", "attention_backend", "compilation_config", "speculative_config"),
    *("enforce_eager", "async_scheduling", "kv_cache_memory_bytes", "num_gpu_blocks_override"),
    *("model_weights", "quantization_config", "model_class_overrides", "runner", "convert"),
    *("worker_cls", "scheduler_cls", "distributed_executor_backend"),
    *Limits.__struct_fields__,
    *("hf_overrides", "hf_config_path", "load_format", "quantization", "trust_remote_code"),
)
"""With these changed behind its back, cgcheck would promise wrong modes, or check another model."""
NO_MICRO_BATCHES = "vLLM has graphs for them only with DeepEP and its like, which link several GPUs"
_UNHONOURED = {
    r"spec_\w+": "a setup chooses the drafter, and `engine.drafts` the number of drafts",
    r"(max_)?cudagraph_capture_sizes?": "use `engine.capture_sizes`",
    r"enable_dbo|ubatch_size|dbo_\w+": NO_MICRO_BATCHES,
    r"data_parallel_(?!size$)\w+|nnodes|node_rank|master_\w+|device_ids": "it starts the ranks "
    "itself, on this machine",
    r"enable_eplb|eplb_config": "it balances experts only as the feature `eplb` does",
    r"enable_elastic_ep": "its number of ranks is fixed",
    r"enable_hc_sp": "it leaves a rank only some of the rows that cgcheck compares",
    r"kv_transfer_config|kv_offloading_\w+": "its only KV connector is the feature `connector`",
    r"(ec|weight)_transfer_config": "an engine has no such connector",
    r"diffusion_config": "diffusion models are not checked",
    r"default_mm_loras|enable_tower_connector_lora": "only the language model gets adapters",
    r"lora_target_modules": "the adapters are drawn for all projections",
}
"""By a pattern of their names, why these would go unchecked."""
_DIAGNOSE = "give your serve line to `cgcheck diagnose`"
_IN_ITS_PLACE = {
    r"model|model_weights|hf_config_path": "use --model",
    r"hf_overrides|model_class_overrides": "edit a copy of the config, and use --model",
    r"quantization\w*": f"use --model with a quantized checkpoint's config, or {_DIAGNOSE}",
    r"trust_remote_code": "use --trust-remote-code",
    r"attention_backend": "use --backend",
    r"enforce_eager": "use --mode eager",
    r"compilation_config|cudagraph_mode": f"use --mode and `engine.capture_sizes`, or {_DIAGNOSE}",
    r"speculative_config": f"use `engine.drafts`, a drafter's setup with --engine, or {_DIAGNOSE}",
    r"async_scheduling|scheduler_cls": "use --engine defaults, which runs vLLM's own scheduler",
    r"kv_cache_memory_bytes|num_gpu_blocks_override": "use `engine.cache_tokens`",
    r"distributed_executor_backend": "give only the sizes, such as tensor_parallel_size",
    r"runner|convert": "use the feature `pooling`, or --model with a pooling model",
    r"load_format|worker_cls": "use `cgcheck diagnose --real`, which takes any real server",
}
MOST_ADAPTERS = 64


def in_its_place(option: str) -> str:
    """What to use for an option that is refused."""
    found = (text for names, text in _IN_ITS_PLACE.items() if re.fullmatch(names, option))
    return next(found, f"use `engine.{option}`" if option in RESERVED else "")


def why_unhonoured(option: str) -> str:
    return next((why for names, why in _UNHONOURED.items() if re.fullmatch(names, option)), "")


class EngineChanges(Limits, frozen=True):
    setup: str | None = None
    drafts: Annotated[int, msgspec.Meta(ge=0, le=32)] | None = None
    dtype: Literal["bfloat16", "float16", "float32"] | None = None
    options: dict[str, Any] = {}
    features: tuple[str, ...] = ()
    graphs: GraphConfig | None = None
    """In place of those that the matrix gives the setup."""

    def __post_init__(self) -> None:
        try:
            spelt = tuple(choose("feature", name, FEATURES) for name in self.features)
        except BadInput as error:
            raise ValueError(str(error)) from None
        force_setattr(self, "features", spelt)
        force_setattr(self, "options", hidden(self.options))
        if len({FEATURES[name].kind for name in self.features}) < len(self.features):
            raise ValueError(f"the features {', '.join(self.features)} have two of one kind")
        for name in filter(RESERVED.__contains__, self.options):
            raise ValueError(f"cgcheck sets the option {name!r} itself; {in_its_place(name)}")
        for name in self.options:
            if why := why_unhonoured(name):
                real = "" if "`engine." in why else "; `cgcheck diagnose --real` takes it"
                raise ValueError(f"cgcheck cannot honour the option {name!r}: {why}{real}")
        ranks_of(self.options)
        if isinstance(most := self.options.get("max_loras"), int) and most > MOST_ADAPTERS:
            raise ValueError(f"'max_loras' is {most}, and cgcheck takes up to {MOST_ADAPTERS}")


def changed_setup(setup: Setup, engine: EngineChanges) -> Setup:
    """Its name is that of `setup`, the features and a digest of all changes, with pluses."""
    changes = replace(engine, setup=None)
    if changes == EngineChanges():
        return setup
    try:
        setup = with_features(setup, engine.features)
    except Misfit as error:
        raise BadInput(f"on the setup {setup.name}, {error}") from None
    limits, options = setup.limits.changed_by(engine), merged(setup.options, engine.options)
    try:
        ranks_of(options)
    except ValueError as error:
        raise BadInput(f"with those of the setup {setup.name}, {error}") from None
    # vLLM would drop the larger sizes, and refuses a cache that one request could overflow.
    most = min(limits.max_num_batched_tokens, limits.max_num_seqs * limits.max_model_len)
    sizes = tuple(sorted({size for size in limits.capture_sizes if size <= most})) or (most,)
    cache = max(limits.cache_tokens, limits.max_model_len)
    digest = hashlib.sha256(msgspec.json.encode(changes, order="sorted")).hexdigest()[:6]
    drafts = setup.drafts if engine.drafts is None else engine.drafts
    changed = replace(
        setup,
        name="+".join([setup.name, *engine.features, digest]),
        limits=replace(limits, capture_sizes=sizes, cache_tokens=cache),
        options=options,
        dtype=engine.dtype or setup.dtype,
        drafts=drafts,
        drafter=setup.drafter if drafts else None,
        speculation=setup.speculation if drafts else {},
    )
    if why := why_unchecked(changed):
        raise BadInput(f"on the setup {setup.name}, {why}")
    return changed
