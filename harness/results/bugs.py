"""Tells by an engine's traits whether its failure is one of the bugs in docs/bugs.md."""

import re
from typing import Any, NamedTuple

from msgspec import Struct

from harness.core.evidence import Evidence
from harness.core.features import features_of
from harness.core.files import read_toml
from harness.core.finding import Kind
from harness.core.known import KnownFailure, StepFilter
from harness.core.spec import EngineSpec, Kernel
from harness.core.user_model import text_of
from harness.planning.cases import PlannedCase
from harness.planning.matrix import CASES
from harness.results.known import excuses, matches
from harness.results.run import Case


class KnownBug(Struct, frozen=True, forbid_unknown_fields=True):
    title: str
    """As docs/bugs.md lists it."""
    finding: tuple[Kind, ...]
    vllm: str
    backends: tuple[str, ...] = ()
    """A bug of the runner or a drafter names none, and is met with any."""
    needs: dict[str, str] = {}
    """Patterns for the engine's traits."""
    kernel: Kernel | None = None
    says: str = ""
    """A part of the exception, if the bug stops the engine."""
    step: StepFilter | None = None
    workaround: dict[str, Any] = {}
    """Engine arguments to try before the usual ones. A false `speculative_config` drops it."""


class _File(Struct, forbid_unknown_fields=True):
    format: int
    bug: tuple[KnownBug, ...]


def known_bugs() -> tuple[KnownBug, ...]:
    return read_toml(CASES / "bugs.toml", _File, 1).bug


class Stack(NamedTuple):
    """What vLLM has made of a setup on this machine."""

    vllm: str
    kernels: tuple[Kernel, ...]
    head_size: int


def bug_of(
    failure: tuple[PlannedCase, Evidence, Case], stack: Stack, bugs: tuple[KnownBug, ...]
) -> KnownBug | None:
    """The first that explains all of its faults."""
    planned, evidence, case = failure
    own = traits(planned.engine, stack.head_size)
    faults = [finding for finding in case.findings if not (finding.hazard or finding.only_explains)]
    cause = evidence.failure.cause if evidence.failure else ""
    for bug in bugs:
        has_traits = all(re.fullmatch(pattern, own[name]) for name, pattern in bug.needs.items())
        if not (has_traits and bug.says in cause and bug.kernel in (None, *stack.kernels)):
            continue
        for backend in _suspects(bug, planned.engine, evidence):
            entry = KnownFailure(backend, bug.finding, bug.title, "", bug.vllm, step=bug.step)
            applies = entry.holds_for(stack.vllm) and matches(entry, planned, evidence)
            if applies and all(excuses(entry, fault, planned, evidence) for fault in faults):
                return bug
    return None


def _suspects(bug: KnownBug, engine: EngineSpec, evidence: Evidence) -> tuple[str, ...]:
    """A hybrid's case has the name of its recurrent backend, whichever layer is wrong."""
    beside = set(bug.backends) & set(evidence.facts.beside) if evidence.facts else bug.says
    own = not bug.backends or (engine.setup.recurrent and beside)
    return (engine.backend,) if own else bug.backends


def traits(engine: EngineSpec, head_size: int) -> dict[str, str]:
    setup, model = engine.setup, text_of(engine.setup.model)
    values = {
        "graphs": engine.graphs,
        "compiler": setup.compiler,
        "dtype": setup.dtype,
        "cache": setup.options.get("kv_cache_dtype", "auto"),
        "block_size": setup.options.get("block_size", ""),
        "model_type": model.get("model_type"),
        "head_size": head_size,
        "window": bool(model.get("sliding_window") and model.get("use_sliding_window", True)),
        "soft_cap": bool(model.get("attn_logit_softcapping")),
        "images": setup.images,
        "adapters": bool(setup.adapters),
        "drafts": setup.drafts > 0,
        "drafter": features_of(setup).get("drafter", ""),
        "async": setup.vllm_scheduler and setup.options.get("async_scheduling") is not False,
        "dp": setup.ranks.data > 1,
        "dcp": setup.ranks.decode_context > 1,
        "pcp": setup.ranks.prefill_context > 1,
    }
    return {
        name: str(value).lower() if type(value) is bool else str(value)
        for name, value in values.items()
    }
