"""Writes the scripts that might show a case's failure."""

import pprint
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
from msgspec.structs import replace

from cgcheck.core.errors import BadInput
from cgcheck.core.evidence import Poison
from cgcheck.core.finding import Finding
from cgcheck.core.secrets import PLACEHOLDER
from cgcheck.core.spec import EngineSpec, PlainEngine
from cgcheck.core.survey import Environment
from cgcheck.planning.planned_case import PlannedCase
from cgcheck.results.run import Case
from cgcheck.scenarios.images import image_spans
from cgcheck.scenarios.placement import placement
from cgcheck.scenarios.schedule import schedule

WRONG = 2
"""A script's exit status for wrong rows. An exception gives 1."""
_LEAST_ALLOWED = 0.05
_SECONDS_OF_A_HANG = 60
_LEFTOVERS: tuple[Poison, ...] = ("the graph pool", "unwritten memory")
_DEATHS = {"crash": "a crash", "capture-failed": "a failed capture"}
_STOPS = _DEATHS | {"hang": "a hang"}
_PUBLIC = "It uses vLLM's public `LLM` and its own scheduler."
_FORCED = "Only forced batches have shown it: the script hands them to the model runner. "
_NOT_SHOWN = "The same requests under vLLM's own scheduler did not."
_NOT_TRIED = "vLLM's own scheduler was not tried, as images would need a processor's files."
_LOADER = jinja2.FileSystemLoader(Path(__file__).parent / "scripts")
_SCRIPTS = jinja2.Environment(
    loader=_LOADER, trim_blocks=True, keep_trailing_newline=True, undefined=jinja2.StrictUndefined
)


class _FromTheEnvironment(str):
    """A value with a secret's placeholder, which the script fills in as it starts."""

    def __repr__(self) -> str:
        return f"os.path.expandvars({str(self)!r})"


def _with_secrets_from_the_environment(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_secrets_from_the_environment(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_with_secrets_from_the_environment, value))
    has_one = isinstance(value, str) and PLACEHOLDER.search(value)
    return _FromTheEnvironment(value) if has_one else value


def _literal(value: object) -> str:
    value = _with_secrets_from_the_environment(value)
    text = pprint.pformat(value, width=92, compact=True, sort_dicts=False)
    members = text[1:-1].replace("\n", "\n   ")
    return f"{text[0]}\n    {members},\n{text[-1]}" if "\n" in text else text


_SCRIPTS.filters["literal"] = _literal


class Script(NamedTuple):
    text: str
    method: str
    reach: str
    """What it says of whether a server can meet the bug."""


def require_scriptable(planned: PlannedCase, case: Case) -> None:
    setup, steps = planned.engine.setup, planned.scenario.steps
    faults = [finding for finding in case.findings if not finding.hazard]
    lacking = {
        "prefill context parallelism": setup.ranks.prefill_context > 1,
        "images under vLLM's scheduler or on a shared prefix": setup.images
        and not _can_be_forced(planned),
        "adapters": setup.adapters and not _only_stops(case),
        "a pooling model or an encoder-decoder": not setup.kind.is_plain,
        "a vision tower": setup.tower,
        "a KV connector": setup.has_connector,
        "expert load balancing": setup.balances_experts,
        "pipeline stages": setup.ranks.pipeline > 1,
        "prompt embeddings or fast prefill": setup.embeds_prompts or setup.fast_prefill,
        "quantized weights": setup.quantized,
        "a sleep or a reload": any(step.pauses for step in steps),
        "a drafter's own rows": faults and all(map(_is_in_drafts, faults)),
        "hazards alone": not faults,
    }
    if what := next((name for name, has in lacking.items() if has), None):
        raise BadInput(f"{case.id}: no script can be written for a failure with {what}")


def _is_in_drafts(fault: Finding) -> bool:
    return bool(fault.at and fault.at.role != "target" and fault.kind not in _STOPS)


def engines_to_try(spec: EngineSpec) -> Iterator[EngineSpec]:
    """N-grams come before a drafter: if they are enough, the bug is none of the drafter's."""
    yield replace(spec, setup=replace(spec.setup, drafter=None, speculation={}))
    if spec.setup.drafter:
        yield spec


def deaths(case: Case) -> list[Finding]:
    return [finding for finding in case.findings if finding.kind in _DEATHS]


def _only_stops(case: Case) -> bool:
    """Then wrong rows would be another bug's, and the engine may have measured no tolerance."""
    faults = [finding for finding in case.findings if not finding.hazard]
    return bool(faults) and all(fault.kind in _STOPS for fault in faults)


def of_graphs(case: Case) -> bool:
    """Whether the same engine is right without graphs."""
    return any(f.kind == "output-mismatch" and not f.hazard for f in case.findings)


def hangs(case: Case) -> bool:
    return any(finding.kind == "hang" for finding in case.findings)


def scripts(
    planned: PlannedCase, case: Case, engine: PlainEngine, environment: Environment, allowed: float
) -> Iterator[Script]:
    """That with vLLM's public `LLM` first, which would need a processor's files for images."""
    setup = planned.engine.setup
    leaks = {f.field for f in case.findings if f.kind == "padding-leak" and not f.hazard}
    wrong_anyway = any(f.kind.endswith("-mismatch") and not f.hazard for f in case.findings)
    common = {
        "title": title(planned, case).replace("\\", "/").replace('"', "'"),
        "version": environment.vllm,
        "wrong": WRONG,
        "allowed": max(_LEAST_ALLOWED, allowed),
        "patience": _SECONDS_OF_A_HANG * hangs(case),
        "variables": engine.variables,
        "secrets": sorted(set(PLACEHOLDER.findall(repr(engine)))),
        "compares": not _only_stops(case),
        "config": engine.config,
        "drafter": engine.drafter,
        "ranks": setup.ranks.count,
        "fills_with_nan": not (wrong_anyway or leaks.isdisjoint(_LEFTOVERS)),
    }
    drafting = " with the drafter" if engine.drafter else ""
    homes = placement(planned.scenario, setup.ranks.data) if setup.ranks.data > 1 else {}
    if not setup.images:
        requests = _requests(planned)
        public = {
            "arguments": engine.arguments | {"max_logprobs": -1},
            "requests": list(requests.values()),
            "homes": homes and [homes[request] for request in requests],
        }
        text = _SCRIPTS.get_template("public.jinja").render(common | public, forced=False)
        yield Script(text, f"vLLM's own scheduler{drafting}", _PUBLIC)
    if _can_be_forced(planned):
        steps, lengths, images, origins = _steps(planned)
        own = {
            "arguments": engine.arguments | {"enable_prefix_caching": False},
            "steps": steps,
            "lengths": lengths,
            "homes": homes and [homes[request] for request in origins],
        }
        text = _SCRIPTS.get_template("forced.jinja").render(
            common | own, forced=True, of_graphs=of_graphs(case), images=images
        )
        reach = _FORCED + (_NOT_TRIED if setup.images else _NOT_SHOWN)
        yield Script(text, f"forced batches{drafting}", reach)


def title(planned: PlannedCase, case: Case) -> str:
    what = next((_STOPS[f.kind] for f in case.findings if f.kind in _STOPS), "wrong output")
    graphs = f" with cudagraph_mode={planned.engine.graphs_in_use}"
    return f"{case.backend}: {what}{graphs * (of_graphs(case) or what != 'wrong output')}"


def _can_be_forced(planned: PlannedCase) -> bool:
    return not (planned.engine.setup.vllm_scheduler or planned.scenario.shares)


def _requests(planned: PlannedCase) -> dict[int, tuple[int, int, int]]:
    """Each arrives in time for its first step, and runs for as long as the scenario has it."""
    scenario, longest = planned.scenario, planned.engine.setup.limits.max_model_len
    contexts = scenario.contexts
    arrivals: dict[int, int] = {}
    prompts: dict[int, int] = {}
    ends: dict[int, int] = {}
    for number, step in enumerate(scenario.steps):
        for query in step.queries:
            arrivals.setdefault(query.request, number + (not contexts[query.request]))
            ends[query.request] = query.end
            if query.decode:
                prompts.setdefault(query.request, query.start + query.placeholders)
    first, found = min(arrivals.values()), {}
    for request, end in ends.items():
        prompt = min(prompts.get(request, end), longest - 3)
        tokens = min(max(2, end - prompt + 1), longest - prompt - 1)
        found[request] = arrivals[request] - first, prompt, tokens
    return found


class _Forced(NamedTuple):
    """After a preemption, a request counts as a new one."""

    steps: list[list[tuple[Any, ...]]]
    lengths: dict[int, int]
    images: dict[int, list[tuple[int, int]]] | None
    origins: list[int]
    """The scenario's request for each of the script's."""


def _steps(planned: PlannedCase) -> _Forced:
    setup = planned.engine.setup
    spans = image_spans(planned.scenario, setup.limits) if setup.images else {}
    images: dict[int, list[tuple[int, int]]] = {}
    numbers: dict[int, int] = {}
    prompts: dict[int, int] = {}
    lengths: Counter[int] = Counter()
    origins: list[int] = []
    steps = []
    for scheduled in schedule(planned.scenario, setup.limits):
        batch = []
        for query in scheduled.step.queries:
            if not query.start:
                numbers[query.request] = len(origins)
                origins.append(query.request)
                prompts[query.request] = scheduled.prompt_lengths[query.request]
            own = numbers[query.request]
            lengths[own] = max(lengths[own], query.end)
            reached = (span for span in spans.get(query.request, ()) if span.stop <= lengths[own])
            images[own] = [(span.start, len(span)) for span in reached]
            shape = query.start, query.count, prompts[query.request]
            batch.append((own, *shape, query.drafts, query.rejected))
        steps.append(batch)
    return _Forced(steps, dict(lengths), images if setup.images else None, origins)
