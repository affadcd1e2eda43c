"""Sets parts of a scenario's outputs beside the rows that their requests give alone."""

import math
from collections.abc import Iterator, Sequence

import torch

from cgcheck.core.step import StepId
from cgcheck.engine.drive.driven_engine import Output
from cgcheck.engine.models.solo import Solo
from cgcheck.scenarios.tokens import Tokens

_REPEATED_ALONE = 4
"""Requests of the last step. Each takes as many steps as the scenario has."""
_Pairs = Iterator[tuple[Output, torch.Tensor]]


def last_drafts(solo: Solo, tokens: Tokens, outputs: Sequence[Output]) -> _Pairs:
    """Those of the last step read all that the earlier ones have cached."""
    passes = [o for o in outputs if o.step.is_last and o.step.role != "target"]
    kept = {span.request: span.start for first in passes[:1] for span in first.spans}
    if not (kept := solo.of_all_ranks(kept)):
        return
    rows = solo.drafts(tokens, kept)
    for output in passes:
        parts = [rows[q.request][q.start - kept[q.request] :][: q.count] for q in output.spans]
        yield output, torch.cat(parts)


def same_queries(solo: Solo, tokens: Tokens, outputs: Sequence[Output]) -> _Pairs:
    """`outputs` are the target's. A few requests repeat theirs, in chunks of the same sizes."""
    requests = [query.request for o in outputs if o.step.is_last for query in o.spans]
    repeats = {
        request: [(o.step, q) for o in outputs for q in o.spans if q.request == request]
        for request in requests[:: -math.ceil(len(requests) / _REPEATED_ALONE) or 1]
    }
    truths: dict[tuple[StepId, int], torch.Tensor] = {}
    for request, own in solo.of_all_ranks(repeats).items():
        rows = solo.same_queries(tokens, [query for _, query in own])
        parts = rows.split([query.count for _, query in own])
        truths |= {(step, request): part for (step, _), part in zip(own, parts, strict=True)}
    for step, spans, rows in outputs:
        by_query = dict(zip(spans, rows.split([query.count for query in spans]), strict=True))
        if repeated := [query for query in spans if (step, query.request) in truths]:
            output = Output(step, repeated, torch.cat([by_query[query] for query in repeated]))
            yield output, torch.cat([truths[step, query.request] for query in repeated])
