"""Whether an engine, a step or a request is of the kind that a trigger names."""

import bisect
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import asdict, replace

from cgcheck.core.evidence import Choices, Evidence
from cgcheck.core.features import features_of
from cgcheck.core.known import Bounds, RequestFilter, StepFilter
from cgcheck.core.spec import EngineSpec, Mode
from cgcheck.core.step import Query, Step, StepId
from cgcheck.core.user_model import text_of
from cgcheck.planning.planned_case import PlannedCase
from cgcheck.scenarios.images import image_spans
from cgcheck.scenarios.placement import placement
from cgcheck.scenarios.schedule import schedule

Traits = Mapping[str, Any]
"""A value for each key of a filter."""
_ANY_REQUEST = RequestFilter()


class Forward(NamedTuple):
    """One pass of the model or of its drafter, on one rank."""

    id: StepId
    step: Step
    mode: Mode | None
    padded: bool | None
    """Both are None if the pass has left no evidence."""
    requests: list[Traits]


def fits(wanted: Struct | None, traits: Traits) -> bool:
    return not wanted or _test_of(wanted)(traits)


def requests_meant(
    steps: StepFilter, requests: RequestFilter | None, forward: Forward
) -> set[int] | None:
    """Those that `requests` picks in a forward of this kind. None if it is not of this kind."""
    batch, traits = forward.step, forward.requests
    if not (
        forward.id.role == steps.role
        and (_has(steps.requests, len(traits)) if steps.requests is not None else traits)
        and _has(steps.uniform, bool(batch.uniform))
        and (forward.mode is None or _has(steps.mode, forward.mode))
        and (forward.padded is None or _has(steps.padded, forward.padded))
        and all(map(_test_of(steps.all or _ANY_REQUEST), traits))
        and all(any(map(_test_of(wanted), traits)) for wanted in steps.any)
    ):
        return None
    picked = {each["number"] for each in filter(_test_of(requests or _ANY_REQUEST), traits)}
    return picked if picked or not requests else None


def glob_matches(pattern: str, text: str) -> bool:
    """Only `*` is special, as fields and exceptions are full of brackets."""
    first, *rest = pattern.split("*")
    if not rest:
        return text == pattern
    at, end = len(first), len(text) - len(rest[-1])
    for part in rest[:-1]:
        if (found := text.find(part, at, end)) < 0:
            return False
        at = found + len(part)
    return at <= end and text.startswith(first) and text.endswith(rest[-1])


def engine_traits(engine: EngineSpec, choices: Choices) -> Traits:
    setup, model = engine.setup, text_of(engine.setup.model)
    overlaps = setup.vllm_scheduler and setup.options.get("async_scheduling") is not False
    return {
        "graphs": engine.graphs,
        "compiler": choices.compiler or setup.compiler,
        "dtype": setup.dtype,
        "cache": str(setup.options.get("kv_cache_dtype", "auto")),
        "model_type": str(model.get("model_type")),
        "architecture": str(next(iter(setup.model.get("architectures", ())), "")),
        "drafter": features_of(setup).get("drafter", ""),
        "block_size": setup.options.get("block_size") or 0,
        "head_size": choices.head_size,
        "power_of_two_heads": choices.head_size.bit_count() <= 1,
        "window": bool(choices.window),
        "soft_cap": bool(model.get("attn_logit_softcapping")),
        "images": setup.images,
        "tower": setup.tower,
        "fast_prefill": setup.fast_prefill,
        "lora": bool(setup.adapters),
        "drafts": bool(setup.drafts),
        "multi_module_mtp": choices.multi_module_mtp,
        "async_scheduling": overlaps,
        "dp": setup.ranks.data > 1,
        "dcp": setup.ranks.decode_context > 1,
        "pcp": setup.ranks.prefill_context > 1,
    }


def forwards_of(case: PlannedCase, evidence: Evidence) -> list[Forward]:
    """In the order in which they ran."""
    setup, forwards = case.engine.setup, []
    images = image_spans(case.scenario, setup.limits) if setup.images else {}
    previous: dict[int, Query] = {}
    for _, alike in itertools.groupby(_launched(case, evidence), lambda each: step_of(each.id)):
        of_a_step = list(alike)
        for forward in of_a_step:
            traits = _request_traits(forward.step, previous, images, case, evidence.choices)
            forwards.append(forward._replace(requests=list(traits)))
        targets = (each.step for each in of_a_step if each.id.role == "target")
        previous |= {query.request: query for step in targets for query in step.queries}
    return forwards


def step_of(forward: StepId) -> tuple[bool, int]:
    """What the passes of one step have in common, on all ranks."""
    return forward.context, forward.number


def _launched(case: PlannedCase, evidence: Evidence) -> Iterator[Forward]:
    """The scenario stands in for the steps of an engine that stopped before it told of them."""
    for seen in evidence.steps:
        yield Forward(seen.id, seen.step, seen.dispatched, seen.padded, [])
    if evidence.steps and not evidence.failure:
        return
    told, ranks = {step_of(seen.id) for seen in evidence.steps}, case.engine.setup.ranks.data
    homes = placement(case.scenario, ranks)
    for each in schedule(case.scenario, case.engine.setup.limits):
        if step_of(each.id) not in told:
            for rank, batch in enumerate(each.step.split(homes, ranks)):
                yield Forward(replace(each.id, rank=rank), batch, None, None, [])


def _request_traits(
    step: Step,
    previous: Mapping[int, Query],
    images: Mapping[int, Sequence[range]],
    case: PlannedCase,
    choices: Choices,
) -> Iterator[Traits]:
    most_drafts = max((query.drafts for query in step.queries), default=0)
    lengths = sorted(query.end for query in step.queries if query.count > 1)
    for query in step.queries:
        last = previous.get(query.request)
        yield {
            "number": query.request,
            "decode": query.decode,
            "tokens": query.count,
            "context": query.start,
            "length": query.end,
            "drafts": query.drafts,
            "missing_drafts": most_drafts - query.drafts if query.decode else 0,
            "placeholders": query.placeholders,
            "accepted": last.drafts - last.rejected if last else 0,
            "rejected": last.rejected if last else 0,
            "room": case.engine.setup.limits.max_model_len - query.kept,
            "window_room": choices.window - query.end,
            "images": sum(
                query.start <= s.start < query.end for s in images.get(query.request, ())
            ),
            "longer": len(lengths) - bisect.bisect_right(lengths, query.end),
        }


def _test_of(wanted: Struct) -> Callable[[Traits], bool]:
    asked = [(key, value) for key, value in asdict(wanted).items() if value is not None]
    return lambda traits: all(_has(value, traits[key]) for key, value in asked)


def _has(wanted: Any, value: Any) -> bool:
    match wanted:
        case tuple():
            return any(_has(each, value) for each in wanted)
        case Bounds(least, most):
            return (least is None or least <= value) and (most is None or value <= most)
        case str():
            return glob_matches(wanted.strip().lower(), value.lower())
    return wanted is None or bool(wanted == value)
