"""A scenario in which prompts are split only at the end of a block.

vLLM's scheduler splits a hybrid model's prompts that way if it caches prefixes.
"""

from collections import defaultdict

from cgcheck.core.limits import Limits
from cgcheck.scenarios.scenario import Scenario
from cgcheck.scenarios.schedule import context_steps, schedule
from cgcheck.scenarios.script import Action, actions_of, script_of


def splits_inside_a_block(scenario: Scenario, limits: Limits, block: int) -> bool:
    return any(
        query.end < each.prompt_lengths.get(query.request, 0) and query.end % block
        for each in schedule(scenario, limits)
        for query in each.step.queries
    )


def with_whole_blocks(scenario: Scenario, limits: Limits, block: int) -> Scenario | None:
    """Each chunk but a prompt's last grows to the end of its block, so it is still a chunk.

    The result may be beyond the limits, and is None if no scenario could say it.
    """
    script, later = script_of(scenario), defaultdict[int, list[str]](list)
    for actions in reversed(script.steps):
        for action in actions:
            later[action.request].append(action.verb)

    def filling(request: int, end: int) -> int:
        return -end % block if later[request][-1:] in (["prompt"], ["pad"]) else 0

    contexts = {n: length + filling(n, length) for n, length in script.contexts.items()}
    lengths = dict(contexts)

    def grown(action: Action) -> Action:
        later[request := action.request].pop()
        if action.verb == "prompt":
            more = filling(request, lengths[request] + action.tokens)
            action = action.resized(action.tokens + more)
        lengths[request] = action.length_after(lengths[request])
        return action

    script = script.edited(grown)._replace(contexts=contexts)
    if not (longer := script.scenario()):
        return None
    # Contexts become steps, or they would be split wherever a step is full.
    first = map(actions_of, context_steps(longer, limits.max_num_batched_tokens, block))
    script = script_of(longer)
    return script._replace(
        contexts=dict.fromkeys(script.contexts, 0), steps=[*first, *script.steps]
    ).scenario()
