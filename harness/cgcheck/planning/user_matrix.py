"""Fits the matrix to the user's own model and engine arguments."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from cgcheck.core.engine_changes import EngineChanges
from cgcheck.core.errors import BadInput
from cgcheck.core.features import why_unchecked
from cgcheck.core.limits import Limits
from cgcheck.core.spec import Setup
from cgcheck.core.user_model import ShrunkModel
from cgcheck.planning.assignment import changed_entries, fits
from cgcheck.planning.machine import GPU_BYTES_AN_ENGINE
from cgcheck.planning.matrix import Matrix, MatrixEntry
from cgcheck.planning.selection import Selection
from cgcheck.process.resources import GIB

_MOST_CACHE_BYTES = GIB
_CACHE_COPIES = 3
_BYTES_A_PARAMETER = 12
"""The engine's weights, the reference's, and a copy of those that measures the rounding noise."""
_BYTES_WITHOUT_REFERENCE = 4
_MOST_STATE_BYTES, _FEWEST_SEATS = GIB, 8
_STATE_COPIES = 12
"""Attention's blocks are as large as a state, and each rerun keeps the states that it wrote."""
_FOR_ATTENTION_ALONE = ("enable_prefix_caching", "block_size")


def fitted_matrix(
    matrix: Matrix, selection: Selection, models: Mapping[str, ShrunkModel], engine: EngineChanges
) -> Matrix:
    if not selection.changes_engines:
        return matrix
    own = (_model_entries(matrix.templates, selection, *each) for each in models.items())
    entries = tuple(itertools.chain(*own)) if models else matrix.entries
    if not entries:
        raise BadInput(f"vLLM has no attention or recurrent backend for the model {min(models)}")
    entries = tuple(changed_entries(entries, engine))
    # One that was asked for stays, so that placing it says why it does not fit.
    kept = tuple(s for s in matrix.scenarios if s.slug in selection.only or fits(entries, s))
    left_out = len(matrix.scenarios) - len(kept)
    kept += tuple(s for s in matrix.of_other_kinds if s not in kept and fits(entries, s))
    return replace(matrix, entries=entries, scenarios=kept or matrix.scenarios, left_out=left_out)


def _model_entries(
    templates: Iterable[MatrixEntry], selection: Selection, name: str, model: ShrunkModel
) -> tuple[MatrixEntry, ...]:
    """Recurrent layers run in every engine, and get engines of their own only if need be."""
    possible = [entry for entry in templates if _config(entry.setup, model)]
    possible = possible[-1:] if selection.profile == "architectures" else possible
    entries = [replace(e, setup=fitted_setup(e.setup, name, model)) for e in possible]
    wanted = {backend.strip().upper() for backend in selection.backends}
    found = list(entries) if model.attends else []
    for backend, entry in itertools.product(model.recurrent, entries):
        if not entry.only and (backend in wanted or not model.attends):
            own = f"{entry.setup.name}+{backend.lower()}"
            setup = replace(entry.setup, name=own, recurrent=backend)
            found.append(replace(entry, setup=setup, only=(backend,), open_to_plugins=False))
    return tuple(found)


def _config(setup: Setup, model: ShrunkModel) -> dict[str, Any] | None:
    if why_unchecked(replace(setup, kind=model.kind)):
        return None
    if setup.quantized:
        return model.quantized.config if model.quantized else None
    return model.with_images if setup.images else model.config


def engine_bytes(setups: Sequence[Setup], model: ShrunkModel | None) -> int:
    """A generous guess of the GPU memory that an engine takes."""
    if not model:
        return GPU_BYTES_AN_ENGINE
    cache = max(setup.limits.cache_tokens for setup in setups) * model.cache_bytes_a_token
    state = _STATE_COPIES * max(s.limits.max_num_seqs * _state_bytes(s, model) for s in setups)
    weights = model.parameters * (
        _BYTES_WITHOUT_REFERENCE if model.no_reference else _BYTES_A_PARAMETER
    )
    return GPU_BYTES_AN_ENGINE + _CACHE_COPIES * cache + weights + state


def _state_bytes(setup: Setup, model: ShrunkModel) -> int:
    """The cache's room for one request: its state, a spare one, and one for each draft."""
    return (2 + setup.drafts) * model.state_bytes


def fitted_setup(setup: Setup, name: str, model: ShrunkModel) -> Setup:
    limits = setup.limits
    length = min(limits.max_model_len, model.max_length or limits.max_model_len)
    tokens = min(limits.cache_tokens, _MOST_CACHE_BYTES // max(1, model.cache_bytes_a_token))
    seats = min(limits.max_num_seqs, _MOST_STATE_BYTES // max(1, _state_bytes(setup, model)))
    limits = Limits(
        max(min(_FEWEST_SEATS, limits.max_num_seqs), seats), 0, length, max(tokens, length)
    )
    dtype = model.dtype
    if setup.dtype == "float32":  # Emulation, where recurrent kernels need a 16-bit type.
        dtype = "float16" if model.recurrent else "float32"
    options = {
        key: value
        for key, value in setup.options.items()
        if not (model.recurrent and key in _FOR_ATTENTION_ALONE)
    }
    if setup.quantized and model.quantized:
        options |= {"kernel_config": {"moe_backend": model.quantized.moe_backend}}
    return replace(
        setup,
        name="+".join(filter(None, [name, setup.name])),
        model=_config(setup, model),
        dtype=dtype,
        limits=setup.limits.changed_by(limits),
        options=options,
        kind=model.kind,
        has_piecewise_engine=setup.has_piecewise_engine and model.kind.is_plain,
        sinks=model.sinks,
        sparse=model.sparse,
        fixed_backends=model.fixed_backends,
        most_support=model.most_support,
        no_reference=setup.no_reference or model.no_reference,
        also_runs=model.recurrent,
    )
