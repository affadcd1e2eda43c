"""What a scenario needs of a model's kind, and what it gives a model that is no plain decoder."""

from cgcheck.core.spec import Setup
from cgcheck.scenarios.scenario import Inputs, Scenario
from cgcheck.scenarios.schedule import schedule

_DRAWN_ROWS = (37, 5, 16, 21, 3)
"""A request whose scenario does not say gets these in turn, on both sides of a block's end."""


def most_audio(setup: Setup) -> int:
    return int(setup.model.get("max_source_positions") or setup.limits.max_model_len)


def inputs_of(scenario: Scenario, setup: Setup) -> dict[int, Inputs]:
    """Those that the setup's model takes."""
    stated, found = {own.request: own for own in scenario.inputs}, {}
    for request in scenario.contexts:
        own = stated.get(request, Inputs(request))
        audio = own.audio or min(_DRAWN_ROWS[request % len(_DRAWN_ROWS)], most_audio(setup))
        found[request] = Inputs(
            request,
            own.pair if setup.kind.token_types else 0,
            audio if setup.kind.has_audio else 0,
        )
    return found


def why_not_of_its_kind(scenario: Scenario, setup: Setup) -> str:
    kind = setup.kind
    if any(own.pair for own in scenario.inputs) and not kind.pooling:
        return "`pair` needs a pooling model"
    if audio := max((own.audio for own in scenario.inputs), default=0):
        if not kind.has_audio:
            return "`audio` needs an encoder-decoder"
        if audio > most_audio(setup):
            return f"`audio` is {audio}, and the encoder has at most {most_audio(setup)} rows"
    if kind.is_plain:
        return ""
    steps = [scheduled.step for scheduled in schedule(scenario, setup.limits)]
    queries = [query for step in steps for query in step.queries]
    if kind.pooling and any(query.decode for query in queries):
        return "a pooling model never decodes; give it only prompts"
    if kind.whole_prompts and any(query.start and not query.decode for query in queries):
        return "vLLM never splits this model's prompts"
    if kind.pooling and any(step.preempted for step in steps):
        return "a pooling model has no tokens of its own to resume with"
    return ""
