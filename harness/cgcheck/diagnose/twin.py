"""The engines that stand in for a deployment."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from msgspec.structs import replace

from cgcheck.core.deployment import Deployment, Gap, Resolved, ResolveTask
from cgcheck.core.errors import BadInput, Misfit
from cgcheck.core.features import why_unchecked, with_features
from cgcheck.core.limits import Limits, thinned
from cgcheck.core.ranks import Ranks
from cgcheck.core.spec import DRAFT_MODEL, EngineSpec, Setup
from cgcheck.diagnose.arguments import RESOLVED, Arguments, sort_arguments
from cgcheck.diagnose.configs import fitted_drafter, rank_options
from cgcheck.diagnose.connector import with_a_connector
from cgcheck.diagnose.line import flag
from cgcheck.diagnose.model_files import Ask
from cgcheck.diagnose.models import Models
from cgcheck.planning.matrix import TwinLimits
from cgcheck.planning.user_matrix import fitted_setup

_ABOUT_RANKS = re.compile(r"\w+_parallel(_size)?|d?cp_\w+|\w*all_reduce|enable_batch_sharded\w+")
_TOWER_GRAPHS = "cudagraph_mm_encoder"
_TOO_NEW = ("speculative_config", "spec_method", "spec_model", "enable_sleep_mode")
_ABOUT_ADAPTERS = re.compile(r"\w*lora\w*")
_ABOUT_THE_CHECKPOINT = re.compile(
    r"model|method|num_speculative_tokens|\w*revision|quantization|max_model_len|subfolder"
    r"|\w*tensor_parallel_size|draft_load_config|moe_backend|prompt_lookup_\w+|suffix_\w+"
    r"|rejection_sample_method|synthetic_\w+"
)


class Twin(NamedTuple):
    engines: list[EngineSpec]
    """The first is the one that is most like the deployment."""
    resolved: Resolved
    changes: list[str]
    gaps: list[Gap]
    """What the deployment has and the twin lacks."""


def make_twin(
    deployment: Deployment,
    models: Models,
    variables: Mapping[str, str],
    most: TwinLimits,
    ask: Ask,
    with_drafter: bool = True,
) -> Twin:
    shrunk, given = models.shrunk, deployment.given
    experts = shrunk.quantized.moe_backend if shrunk.quantized else "triton"
    arguments = sort_arguments(deployment, variables, experts)
    images = bool(shrunk.with_images) and not given.get("language_model_only")
    options = arguments.options | rank_options(models.ranks)
    published = Setup(
        model=models.config,
        options=options | {name: given[name] for name in RESOLVED if name in given},
        drafter=models.drafter.config if models.drafter else None,
        speculation=arguments.speculation,
        recurrent=None if shrunk.attends else shrunk.recurrent[0],
        kind=shrunk.kind,
        images=images,
        sinks=shrunk.sinks,
        sparse=shrunk.sparse,
        fixed_backends=shrunk.fixed_backends,
    )
    drafter_name = models.drafter.name if models.drafter else ""
    breakable = variables.get("VLLM_USE_BREAKABLE_CUDAGRAPH")
    resolved: Resolved = ask(ResolveTask(published, drafter_name, breakable, deployment.offline))
    gaps = [*arguments.gaps, *models.gaps, *resolved.gaps]
    if resolved.may_run_v1 and "VLLM_USE_V2_MODEL_RUNNER" not in variables:
        gaps.append(Gap("the V1 runner, which this release of vLLM may pick"))
    if resolved.too_old:
        asked = [*rank_options(models.ranks), *(name for name in _TOO_NEW if given.get(name))]
        lost = f"ranks, a drafter or sleep, as {resolved.too_old}"
        gaps.append(Gap(lost, " and ".join(map(flag, asked))))
        options = _less(options, _ABOUT_RANKS) | {"enable_sleep_mode": False}
        models, with_drafter = models._replace(ranks=Ranks()), False
    setup = _setup(resolved, arguments._replace(options=options), most, gaps)
    setup = replace(setup, recurrent=published.recurrent)
    if resolved.method and with_drafter:
        setup = _with_drafter(setup, resolved.method, arguments, models, ask, gaps)
    setups = [_fitted(each, models, resolved) for each in _setups(setup, models, resolved, images)]
    if arguments.compilation.get(_TOWER_GRAPHS):
        setups = _with_a_tower(setups, gaps)
    setups = _checkable(setups, gaps)
    if given.get("enable_eplb"):
        balancing = given.get("eplb_config") or {}
        setups += _with_moving_experts(setup, balancing, models, resolved, gaps)
    setups += with_a_connector(setups, given, variables, resolved, gaps)
    if options.get("enable_lora") and not any(each.adapters for each in setups):
        lost = "LoRA, as adapters need 16 bits and a model that Transformers builds"
        gaps.append(Gap(lost, "--enable-lora"))
    backend = resolved.backend or shrunk.recurrent[0]
    changes = [*shrunk.changes, *models.changes, *_shrunk_limits(resolved.limits, setups[0].limits)]
    engines = [EngineSpec(backend, each, resolved.graphs) for each in setups]
    return Twin(engines, resolved, [c for c in changes if "`quantized`" not in c], gaps)


def _setup(resolved: Resolved, arguments: Arguments, most: TwinLimits, gaps: list[Gap]) -> Setup:
    own, options = resolved.limits, dict(arguments.options)
    if attention := options.get("attention_config"):  # vLLM takes a backend's name only once.
        options["attention_config"] = {k: v for k, v in attention.items() if k != "backend"}
    tokens = min(own.max_num_batched_tokens, most.max_num_batched_tokens)
    seats = min(own.max_num_seqs, most.max_num_seqs, max(1, tokens // (1 + resolved.drafts)))
    sizes = thinned((s for s in own.capture_sizes if s <= max(most.capture_sizes)), most.captured)
    limits = Limits(
        seats, tokens, min(own.max_model_len, most.max_model_len), most.cache_tokens, sizes
    )
    setup = Setup(
        dtype=resolved.dtype,
        limits=limits,
        options=options | {"kv_cache_dtype": resolved.cache_dtype},
        drafts=resolved.drafts,
        compiler=resolved.compiler,
        compilation=arguments.compilation,
        has_piecewise_engine=False,
    )
    if not resolved.environment.emulated:
        return setup
    unseen = "all that emulation cannot see: the GPU's own backends, Inductor and 16-bit types"
    gaps.append(Gap(unseen))
    if "fp8" in resolved.cache_dtype:
        gaps.append(Gap("the fp8 cache, which cannot be emulated", "--kv-cache-dtype"))
        setup = replace(setup, options=options)
    compiler = "none" if resolved.compiler == "none" else "eager"
    return replace(setup, dtype="float32", compiler=compiler)


def _with_drafter(
    setup: Setup, method: str, arguments: Arguments, models: Models, ask: Ask, gaps: list[Gap]
) -> Setup:
    stated = arguments.speculation.items()
    kept = {key: value for key, value in stated if not _ABOUT_THE_CHECKPOINT.fullmatch(key)}
    drafter: dict[str, Any] = models.shrunk.config
    try:
        if models.drafter and method == DRAFT_MODEL:
            drafter = ask(models.drafter).config
        elif models.drafter:
            drafter = fitted_drafter(models.drafter.config, models.shrunk.config)
    except (BadInput, KeyError) as error:
        lost = f"the drafter, which cannot be shrunk ({error!r:.160})"
        gaps.append(Gap(lost, "--speculative-config"))
        return setup
    return replace(setup, drafter=drafter, speculation=kept | {"method": method})


def _setups(setup: Setup, models: Models, resolved: Resolved, images: bool) -> Iterator[Setup]:
    """No one engine can have all checks: steps in flight rule out audits, for example."""
    quantized, ranks = bool(models.shrunk.quantized), models.ranks
    deployed = replace(
        setup, quantized=quantized, no_reference="its weights are quantized" if quantized else ""
    )
    if _needs_exact_steps(ranks):
        deployed = replace(deployed, drafts=0, drafter=None, speculation={})
    yield replace(deployed, name="twin")
    alone = replace(setup, options=_less(setup.options, _ABOUT_RANKS))
    scheduling = {
        "enable_prefix_caching": resolved.prefix_caching,
        "async_scheduling": resolved.async_scheduling,
    }
    served = alone if _needs_exact_steps(ranks) else deployed
    if models.shrunk.kind.is_plain:
        yield served.changed({"name": "twin-served", "vllm_scheduler": True, "options": scheduling})
    if quantized or ranks.count > 1:
        yield replace(alone, name="twin-plain")
    if images:
        alone = replace(alone, drafter=None, speculation={}, no_reference="its prompts have images")
        yield replace(alone, name="twin-images", images=True)


def _needs_exact_steps(ranks: Ranks) -> bool:
    """These are checked without drafts and vLLM's scheduler, which get another engine."""
    return ranks.prefill_context * ranks.pipeline > 1


def _with_a_tower(setups: list[Setup], gaps: list[Gap]) -> list[Setup]:
    """Only the engine with images has a tower to capture."""
    *others, last = (each.changed({"compilation": {_TOWER_GRAPHS: False}}) for each in setups)
    try:
        return [*others, with_features(last, ["tower"])]
    except Misfit as error:
        flags = f"--compilation-config.{_TOWER_GRAPHS}"
        gaps.append(Gap(f"{flags}, as {error}", flags))
        return [*others, last]


def _with_moving_experts(
    setup: Setup, stated: Mapping[str, Any], models: Models, resolved: Resolved, gaps: list[Gap]
) -> list[Setup]:
    """Copies of an expert are equal only if they come from a checkpoint, so it is not quantized."""
    options = setup.options | {"enable_sleep_mode": False}
    plain = replace(setup, name="twin-eplb", options=options, drafter=None, speculation={})
    if _needs_exact_steps(models.ranks):
        plain = replace(plain, drafts=0)
    try:
        if resolved.too_old:
            raise Misfit(resolved.too_old)
        balanced = with_features(_fitted(plain, models, resolved), ["eplb"])
    except Misfit as error:
        gaps.append(Gap(f"--enable-eplb, as {error}", "--enable-eplb"))
        return []
    gaps.append(Gap("experts that move in the background, over NIXL, or from an initial placement"))
    kept = {key: stated[key] for key in ("policy", "rebalance") if key in stated}
    return [balanced.changed({"options": {"eplb_config": kept}})]


def _checkable(setups: list[Setup], gaps: list[Gap]) -> list[Setup]:
    """Each engine goes without what cannot be judged on it. What all lack is a gap."""
    for option in ("kv_sharing_fast_prefill", "enable_prompt_embeds", "pipeline_parallel_size"):
        lost = ""
        for number, each in enumerate(setups):
            less = replace(each, options=_less(each.options, re.compile(option)))
            if (why := why_unchecked(each)) != why_unchecked(less):
                setups[number], lost = less, why
        if lost and not any(option in each.options for each in setups):
            gaps.append(Gap(f"{flag(option)}, as {lost}", flag(option)))
    return setups


def _fitted(setup: Setup, models: Models, resolved: Resolved) -> Setup:
    fitted = fitted_setup(setup, "", models.shrunk)
    options, limits = fitted.options | setup.options, fitted.limits
    dtype = fitted.dtype if resolved.environment.emulated else setup.dtype
    if resolved.environment.emulated and (
        options.get("enable_lora") or "kv_cache_dtype" in options
    ):
        needs_16_bits = options.get("enable_lora") or options["kv_cache_dtype"] != "auto"
        dtype = "float16" if needs_16_bits else dtype
    if fitted.no_reference or dtype == "float32":
        options = _less(options, _ABOUT_ADAPTERS)
    # Only vLLM's scheduler knows where such a model's prefixes may end.
    only_served = models.shrunk.recurrent or resolved.lookahead > 1
    if "block_size" in options and not (setup.vllm_scheduler or only_served):
        options |= {"enable_prefix_caching": resolved.prefix_caching}
        options.pop("prefix_cache_retention_interval", None)  # It is the scheduler's matter.
    most = min(limits.max_num_batched_tokens, limits.max_num_seqs * limits.max_model_len)
    sizes = tuple(size for size in limits.capture_sizes if size <= most) or (1,)
    return replace(
        fitted, dtype=dtype, options=options, limits=replace(limits, capture_sizes=sizes)
    )


def _less(options: Mapping[str, Any], names: re.Pattern[str]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if not names.fullmatch(name)}


def _shrunk_limits(own: Limits, twin: Limits) -> Iterator[str]:
    for name in ("max_num_seqs", "max_num_batched_tokens", "max_model_len"):
        if getattr(own, name) != getattr(twin, name):
            yield f"{name} {getattr(own, name)} -> {getattr(twin, name)}"
    if own.capture_sizes and own.capture_sizes != twin.capture_sizes:
        yield f"{len(twin.capture_sizes)} of its {len(own.capture_sizes)} captured sizes"
