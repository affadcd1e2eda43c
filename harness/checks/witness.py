"""Says which step a finding is about."""

from harness.evidence import StepEvidence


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
