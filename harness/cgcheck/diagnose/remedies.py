"""The changes to a serve line that are worth trying after a failure, cheapest first."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from cgcheck.core.deployment import Resolved
from cgcheck.core.finding import Finding
from cgcheck.core.known import KnownBug
from cgcheck.core.spec import Compiler, merged
from cgcheck.diagnose.arguments import SPECULATION
from cgcheck.diagnose.connector import CONNECTOR, flags_of
from cgcheck.diagnose.line import flag, spelt

Remedy = dict[str, Any]
"""By name, the whole new value of each engine argument that changes."""
_LOWER_MODES = {
    "FULL": ("FULL_AND_PIECEWISE", "PIECEWISE"),
    "FULL_AND_PIECEWISE": ("PIECEWISE",),
    "FULL_DECODE_ONLY": ("PIECEWISE",),
}
_WITHOUT_THE_COMPILER: tuple[Remedy, ...] = (
    {"compilation_config": {"mode": 0}},
    {"enforce_eager": True},
)


class Running(NamedTuple):
    """What vLLM has made of the failing line."""

    graphs: str
    compiler: Compiler
    other_backends: tuple[str, ...]
    dtype: str
    cache_dtype: str
    drafts: int


def remedies(
    given: Mapping[str, Any],
    resolved: Resolved | Running,
    faults: Sequence[Finding],
    bugs: Sequence[KnownBug],
    suspect: Literal["graphs", "compiler", None] = None,
) -> list[Remedy]:
    """A `suspect` overrules what the faults suggest."""
    found: list[Remedy] = []
    # What only an independent truth shows is as wrong without graphs.
    graphs_matter = bool(suspect) or any(fault.kind != "reference-mismatch" for fault in faults)
    usual = (
        _WITHOUT_THE_COMPILER if suspect == "compiler" else _usual(given, resolved, graphs_matter)
    )
    for changes in (*(bug.workaround for bug in bugs), *usual):
        if changes.get("speculative_config") is False:
            changes = _without_speculation(given)
        whole = merged(given, changes)
        if changes and (remedy := {name: whole[name] for name in changes}) not in found:
            found.append(remedy)
    return found


def describe(remedy: Remedy) -> str:
    return " ".join(
        " ".join(spelt(name, new)) or f"no {flag(name)}" for name, new in remedy.items()
    )


def _usual(
    given: Mapping[str, Any], resolved: Resolved | Running, graphs_matter: bool
) -> Iterator[Remedy]:
    for mode in _LOWER_MODES.get(resolved.graphs, ()) if graphs_matter else ():
        yield {"compilation_config": {"cudagraph_mode": mode}}
    for backend in resolved.other_backends:
        in_its_config = "backend" in given.get("attention_config", {})
        yield (
            {"attention_config": {"backend": backend}}
            if in_its_config
            else {"attention_backend": backend}
        )
    if resolved.cache_dtype != "auto":
        yield {"kv_cache_dtype": "auto" if "kv_cache_dtype" in given else resolved.dtype}
    if resolved.drafts:
        yield _without_speculation(given)
    if flags_of(given):
        yield dict.fromkeys(name for name in CONNECTOR if name in given)
    if graphs_matter and resolved.graphs != "NONE" and resolved.compiler != "none":
        yield {"compilation_config": {"cudagraph_mode": "NONE"}}
    if graphs_matter and (resolved.graphs, resolved.compiler) != ("NONE", "none"):
        yield {"enforce_eager": True}


def _without_speculation(given: Mapping[str, Any]) -> Remedy:
    return dict.fromkeys(name for name in ("speculative_config", *SPECULATION) if name in given)
