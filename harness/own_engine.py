"""The `engine` table of a scenario, which changes the limits and options of a setup."""

import hashlib

import msgspec
from msgspec.structs import replace

from harness.errors import BadInput
from harness.scenario import OwnEngine
from harness.spec import Limits, Setup

_LARGEST = {
    "max_num_seqs": 4096,
    "max_num_batched_tokens": 1 << 16,
    "max_model_len": 1 << 15,
    "cache_tokens": 1 << 22,
}
_MOST_DRAFTS, _MOST_CAPTURE_SIZES = 32, 128
_RESERVED = (
    *("model", "dtype", "attention_backend", "compilation_config", "speculative_config"),
    *("enforce_eager", "async_scheduling", "kv_cache_memory_bytes", "num_gpu_blocks_override"),
    *("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size", *_LARGEST),
    *("hf_overrides", "hf_config_path", "load_format", "quantization", "trust_remote_code"),
)
"""With these changed behind its back, cgcheck would promise wrong modes, or check another model."""


def check_own_engine(engine: OwnEngine) -> None:
    for name, largest in _LARGEST.items():
        _check_range(name, getattr(engine, name), 1, largest)
    _check_range("drafts", engine.drafts, 0, _MOST_DRAFTS)
    if engine.capture_sizes is not None:
        if not 1 <= len(engine.capture_sizes) <= _MOST_CAPTURE_SIZES:
            raise BadInput(f"`engine.capture_sizes` holds 1 to {_MOST_CAPTURE_SIZES} sizes")
        for size in engine.capture_sizes:
            _check_range("capture_sizes", size, 1, _LARGEST["max_num_batched_tokens"])
    for name in engine.options:
        if name in _RESERVED:
            instead = f"; use `engine.{name}`" if name in OwnEngine.__struct_fields__ else ""
            raise BadInput(f"cgcheck sets the option {name!r} itself{instead}")


def changed_setup(setup: Setup, engine: OwnEngine) -> Setup:
    """Its name is that of `setup`, a plus and a digest of the changes."""
    changes = replace(engine, setup=None)
    if changes == OwnEngine():
        return setup
    given = {name: getattr(engine, name) for name in Limits.__struct_fields__}
    limits = replace(setup.limits, **{k: v for k, v in given.items() if v is not None})
    # vLLM would drop the larger sizes, and refuses a cache that one request could overflow.
    most = min(limits.max_num_batched_tokens, limits.max_num_seqs * limits.max_model_len)
    sizes = tuple(sorted({size for size in limits.capture_sizes if size <= most})) or (most,)
    cache = max(limits.cache_tokens, limits.max_model_len)
    digest = hashlib.sha256(msgspec.json.encode(changes, order="sorted")).hexdigest()[:6]
    drafts = setup.drafts if engine.drafts is None else engine.drafts
    return replace(
        setup,
        name=f"{setup.name}+{digest}",
        limits=replace(limits, capture_sizes=sizes, cache_tokens=cache),
        options=merged(setup.options, engine.options),
        dtype=engine.dtype or setup.dtype,
        drafts=drafts,
        drafter=setup.drafter if drafts else None,
    )


def merged(options: dict[str, object], changes: dict[str, object]) -> dict[str, object]:
    """A nested table, such as `attention_config`, keeps the keys that `changes` leaves alone."""
    result = dict(options)
    for name, value in changes.items():
        old = result.get(name)
        result[name] = old | value if isinstance(old, dict) and isinstance(value, dict) else value
    return result


def _check_range(name: str, value: int | None, least: int, most: int) -> None:
    if value is not None and not least <= value <= most:
        raise BadInput(f"`engine.{name}` has {value}, and must be from {least} to {most}")
