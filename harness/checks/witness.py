"""Says which step, row or spot of the cache a finding is about."""

from harness.evidence import NOT_FINITE, Place, RowError, StepEvidence


def describe_row(row: RowError) -> str:
    change = f"by {row.error:.3g}" if row.error < NOT_FINITE else "to or from NaN or infinity"
    return f"request {row.request}, token {row.token} changes {change}"


def describe_place(place: Place) -> str:
    where = f"block {place.block} of {place.layer}"
    if place.request is None:
        return f"{where}, which no request holds"
    what = "the state" if place.token is None else f"token {place.token}"
    return f"{what} of request {place.request} ({where})"


def describe(step: StepEvidence) -> str:
    text = step.step.text
    text = f"{step.label}: {text if len(text) <= 100 else text[:97] + '...'}"
    if step.role == "target" and any(query.drafts for query in step.step.queries):
        text += " with drafts"
    if not step.step.queries or not step.padded:
        return text
    if step.padded_requests == step.padded_tokens:
        return f"{text}, padded to {step.padded_requests} requests"
    if step.padded_requests > len(step.step.queries):
        return f"{text}, padded to {step.padded_requests} requests and {step.padded_tokens} tokens"
    return f"{text}, padded to {step.padded_tokens} tokens"
