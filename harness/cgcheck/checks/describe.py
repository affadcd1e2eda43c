"""Says which step, row or spot of the cache a finding is about."""

from typing import Any

from cgcheck.core.evidence import (
    DRAFT_LOGITS,
    NOT_FINITE,
    CachePosition,
    EagerRerun,
    Leak,
    RowError,
    StepEvidence,
)
from cgcheck.core.finding import Finding, Kind
from cgcheck.core.text import abridged


def describe_row(row: RowError) -> str:
    change = f"by {row.error:.3g}" if row.error < NOT_FINITE else "to or from NaN or infinity"
    return f"request {row.request}, token {row.token} changes {change}"


def describe_position(position: CachePosition) -> str:
    if position.layer == DRAFT_LOGITS:
        return f"request slot {position.block} of {DRAFT_LOGITS}, which is not in the batch"
    where = f"block {position.block} of {position.layer}"
    if position.request is None:
        return f"{where}, which no request holds"
    what = "the state" if position.token is None else f"token {position.token}"
    return f"{what} of request {position.request} ({where})"


def finding_at(step: StepEvidence, kind: Kind, message: str, **more: Any) -> Finding:
    return Finding(kind, message, _describe(step), at=step.id, mode=step.dispatched, **more)


def _describe(step: StepEvidence) -> str:
    text = f"{step.id.label}: {abridged(step.step.text, 100)}"
    if step.batches:
        text += f" of {abridged('|'.join(batch.text for batch in step.batches), 100)}"
    if step.id.role == "target" and any(query.drafts for query in step.step.queries):
        text += " with drafts"
    if not step.step.queries or not step.padded:
        return text
    if step.padded_requests == step.padded_tokens:
        return f"{text}, padded to {step.padded_requests} requests"
    if step.padded_requests > len(step.step.queries):
        return f"{text}, padded to {step.padded_requests} requests and {step.padded_tokens} tokens"
    return f"{text}, padded to {step.padded_tokens} tokens"


def describe_difference(seen: Leak | EagerRerun) -> str:
    """By a row, unless only the cache differs."""
    if seen.cache_position and not seen.worst.error:
        return f"{describe_position(seen.cache_position)} changes by {seen.cache_error:.3g}"
    return describe_row(seen.worst)
