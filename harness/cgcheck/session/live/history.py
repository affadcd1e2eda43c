"""Turns the shapes of a server's last steps into a scenario."""

from collections import Counter
from collections.abc import Sequence

from msgspec.structs import replace

from cgcheck.core.engine_changes import EngineChanges
from cgcheck.core.limits import MOST_CAPTURE_SIZES, thinned
from cgcheck.core.live import LiveBatch, LiveFacts
from cgcheck.scenarios.grammar import MAX_REQUESTS
from cgcheck.scenarios.scenario import Scenario
from cgcheck.scenarios.script import Action, Script

_LONGEST, _CACHE_TOKENS, _MOST_DRAFTS = 8192, 131072, 32
_BLOCK = 256
"""A context is shortened by multiples of this, which keeps its place in a block."""


def scenario_of(name: str, batches: Sequence[LiveBatch], facts: LiveFacts) -> Scenario | None:
    """With as many of the last steps as a small engine can run. None if not even one."""
    for first in range(len(batches)):
        script = _script(batches[first:])
        if scenario := _with_short_contexts(script, facts):
            limits = facts.limits
            sizes = thinned(limits.capture_sizes, MOST_CAPTURE_SIZES)
            engine = EngineChanges(
                min(max(limits.max_num_seqs, len(script.contexts)), MAX_REQUESTS),
                min(max(limits.max_num_batched_tokens, len(script.contexts)), 8 * _LONGEST),
                min(limits.max_model_len + facts.drafts + 1, _LONGEST),
                _CACHE_TOKENS,
                sizes,
                drafts=min(facts.drafts, _MOST_DRAFTS),
            )
            about = f"Steps {batches[first].number} to {batches[-1].number} of a server."
            return replace(scenario, name=name, about=about, engine=engine)
    return None


def _script(batches: Sequence[LiveBatch]) -> Script:
    """A request that does not go on from its last step, as after a preemption, is a new one."""
    contexts: dict[int, int] = {}
    steps: list[list[Action]] = []
    latest: dict[str, tuple[list[Action], int, int]] = {}
    """For each request: its latest step, its place in that, and where it ended there."""
    for batch in batches:
        step: list[Action] = []
        steps.append(step)
        shapes = zip(map(int, batch.starts), map(int, batch.counts), batch.prompting, strict=True)
        for name, (start, count, prompting) in zip(batch.names, shapes, strict=True):
            request = len(contexts)
            if name in latest:
                earlier, place, end = latest[name]
                last = earlier[place]
                if 0 <= end - start < (last.tokens if last.verb == "decode" else 1):
                    request, earlier[place] = last.request, last._replace(rejected=end - start)
            contexts.setdefault(request, start)
            latest[name] = step, len(step), start + count
            step.append(Action(request, "prompt" if prompting or not start else "decode", count))
    return Script(contexts, steps)


def _with_short_contexts(script: Script, facts: LiveFacts) -> Scenario | None:
    grown: Counter[int] = Counter()
    for action in (action for step in script.steps for action in step):
        grown[action.request] += action.tokens
    spare = (_CACHE_TOKENS - grown.total()) // len(grown)
    contexts = {}
    for request, context in script.contexts.items():
        if (room := min(spare, _LONGEST - facts.drafts - 1 - grown[request])) < min(context, 1):
            return None
        aligned = room - (room - context) % _BLOCK
        contexts[request] = min(context, aligned if aligned > 0 else room)
    return script._replace(contexts=contexts).scenario() if len(grown) <= MAX_REQUESTS else None
