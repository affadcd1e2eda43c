"""Fits the matrix to the user's own model and engine arguments."""

from collections.abc import Iterable

from msgspec.structs import replace

from harness.errors import BadInput
from harness.machine import GIB, GPU_BYTES_AN_ENGINE
from harness.matrix_file import Matrix, Row
from harness.own_engine import changed_setup
from harness.own_model import Shrunk
from harness.placement import fits
from harness.scenario import OwnEngine
from harness.selection import Selection

_MOST_CACHE_BYTES = GIB
_CACHE_COPIES = 3
_BYTES_A_PARAMETER = 12
"""The engine's weights, the reference's, and a copy of those that measures the rounding noise."""
_RECURRENT_STATE_BYTES = 12 * GIB
_FOR_ATTENTION_ALONE = ("enable_prefix_caching", "block_size")


def tailored(
    matrix: Matrix, selection: Selection, model: Shrunk | None, engine: OwnEngine
) -> Matrix:
    if not selection.tailored:
        return matrix
    rows = _model_rows(matrix.templates, selection, model) if model else matrix.rows
    if not rows:
        raise BadInput(
            f"vLLM has no attention or recurrent backend for the model {selection.model}"
        )
    rows = tuple(replace(row, setup=changed_setup(row.setup, engine)) for row in rows)
    # One that was asked for stays, so that placing it says why it does not fit.
    kept = tuple(s for s in matrix.scenarios if s.slug in selection.only or fits(rows, s))
    left_out = len(matrix.scenarios) - len(kept)
    return replace(matrix, rows=rows, scenarios=kept or matrix.scenarios, left_out=left_out)


def _model_rows(templates: Iterable[Row], selection: Selection, model: Shrunk) -> tuple[Row, ...]:
    """Recurrent layers run in every engine, and get engines of their own only if need be."""
    rows = [_fitted(row, selection.model, model) for row in templates]
    wanted = {backend.strip().upper() for backend in selection.backends}
    recurrent = [
        replace(
            row,
            setup=replace(row.setup, name=f"{row.setup.name}+{backend.lower()}", recurrent=backend),
            only=(backend,),
        )
        for backend in model.recurrent
        for row in rows
        if not row.only and (backend in wanted or not model.attends)
    ]
    return *(rows if model.attends else ()), *recurrent


def engine_bytes(matrix: Matrix, model: Shrunk | None) -> int:
    """A generous guess of the GPU memory that an engine takes."""
    if not model:
        return GPU_BYTES_AN_ENGINE
    cache = max(row.setup.limits.cache_tokens for row in matrix.rows) * model.cache_bytes_a_token
    state = _RECURRENT_STATE_BYTES if model.recurrent else 0
    weights = model.parameters * _BYTES_A_PARAMETER
    return GPU_BYTES_AN_ENGINE + _CACHE_COPIES * cache + weights + state


def _fitted(row: Row, name: str, model: Shrunk) -> Row:
    setup, limits = row.setup, row.setup.limits
    length = min(limits.max_model_len, model.max_length or limits.max_model_len)
    tokens = min(limits.cache_tokens, _MOST_CACHE_BYTES // max(1, model.cache_bytes_a_token))
    dtype = model.dtype
    if setup.dtype == "float32":  # Emulation, where recurrent kernels need a 16-bit type.
        dtype = "float16" if model.recurrent else "float32"
    options = {
        key: value
        for key, value in setup.options.items()
        if not (model.recurrent and key in _FOR_ATTENTION_ALONE)
    }
    fitted = replace(
        setup,
        name="+".join(filter(None, [name, setup.name])),
        model=model.config,
        dtype=dtype,
        limits=replace(limits, max_model_len=length, cache_tokens=max(tokens, length)),
        options=options,
        sinks=model.sinks,
        also_runs=model.recurrent,
    )
    return replace(row, setup=fitted)
