"""The edits that a scenario is shrunk by. Each gives its boldest candidates first."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

from cgcheck.scenarios.scenario import Share
from cgcheck.scenarios.script import Action, Actions, Script

_Place = int | tuple[int, int]
"""A request's context, or an action within a step."""
_MOST_PAIRED = 12
_BLOCKS = (16, 64)
"""A number is also tried at the same place within a smaller block."""


def _nothing(script: Script) -> Iterator[Script]:
    yield Script({}, [])


def _fewer_steps(script: Script) -> Iterator[Script]:
    for start, end in _spans(len(script.steps)):
        steps = [*script.steps[:start], *script.steps[end:]]
        yield script._replace(steps=steps, contexts=_made_up_for(script, start, end))
        yield script._replace(steps=steps)


def _sooner_end(script: Script) -> Iterator[Script]:
    """The last step may be there only for its mode, which more drafts give the one before it."""
    if len(script.steps) > 1:
        *earlier, step, last = script.steps
        full = max(action.tokens for action in last)
        filled = [
            action._replace(tokens=full, rejected=action.rejected + full - action.tokens)
            if action.verb == "decode" and action.tokens < full
            else action
            for action in step
        ]
        yield script._replace(steps=[*earlier, filled])


def _fewer_requests(script: Script) -> Iterator[Script]:
    requests = script.requests
    for start, end in _spans(len(requests)):
        gone = set(requests[start:end])
        rests = [
            ([action for action in step if action.request not in gone], step)
            for step in script.steps
        ]
        yield script._replace(steps=[rest for rest, step in rests if rest or not step])
        yield script._replace(steps=[_refilled(*pair) for pair in rests if pair[0] or not pair[1]])


def _reused_requests(script: Script) -> Iterator[Script]:
    """One request does the work of another."""

    def merged(kept: int, gone: int) -> Script:
        return script.edited(lambda a: a._replace(request=kept) if a.request == gone else a)

    few = script.requests if len(script.requests) <= _MOST_PAIRED else []
    return itertools.starmap(merged, itertools.permutations(few, 2))


def _fewer_actions(script: Script) -> Iterator[Script]:
    for number, step in enumerate(script.steps):
        for start, end in _spans(len(step)):
            if rest := [*step[:start], *step[end:]]:
                lengths = _made_up_for(script, number, number + 1)
                contexts = {action.request: lengths[action.request] for action in step[start:end]}
                fewer = _with_step(script, number, rest)
                yield fewer._replace(contexts={**script.contexts, **contexts})
                yield fewer


def _shorter_all_round(script: Script) -> Iterator[Script]:
    """A fault may need lengths that are equal, or a fixed distance apart."""
    yield script._replace(contexts={n: min(size, 1) for n, size in script.contexts.items()})
    least = min(filter(None, script.contexts.values()), default=0)
    for lower in _below(least, 1):
        cut = least - lower
        yield script._replace(contexts={n: c and c - cut for n, c in script.contexts.items()})


def _smaller_pairs(script: Script) -> Iterator[Script]:
    """Or it may need two steps, perhaps one for the contexts, to have as many tokens."""
    sizes: list[tuple[int, _Place]] = [(n, request) for request, n in script.contexts.items()]
    for number, step in enumerate(script.steps):
        sizes += [
            (action.tokens, (number, i)) for i, action in enumerate(step) if action.verb == "prompt"
        ]
    large = [(size, place) for size, place in sizes if size > 1]
    for pair in itertools.combinations(large if len(large) <= _MOST_PAIRED else [], 2):
        least = min(size for size, _ in pair)
        for lower in _below(least, 1):
            edited = script
            for size, place in pair:
                edited = _resized(edited, place, size - least + lower)
            yield edited


def _shorter_contexts(script: Script) -> Iterator[Script]:
    for request, context in script.contexts.items():
        for lower in _below(context, 0):
            yield _resized(script, request, lower)


def _smaller_actions(script: Script) -> Iterator[Script]:
    for number, step in enumerate(script.steps):
        for index, action in enumerate(step):
            for tokens in _below(action.tokens, 1):
                edited = _with_action(script, number, index, action.resized(tokens))
                yield edited
                context = script.contexts[action.request] + action.tokens - tokens
                yield _resized(edited, action.request, context)
            for rejected in range(action.rejected):
                yield _with_action(script, number, index, action._replace(rejected=rejected))
            if action.verb == "prompt" and action.tokens == 1:
                yield _with_action(script, number, index, action._replace(verb="decode"))


def _fewer_pauses(script: Script) -> Iterator[Script]:
    for number, step in enumerate(script.steps):
        if step and step[0].pauses:
            for pauses in ((), ("reload",), ("sleep1", "wake")):
                yield _with_step(script, number, [a._replace(pauses=pauses) for a in step])


def _less_shared(script: Script) -> Iterator[Script]:
    for share in script.shares:
        others = [other for other in script.shares if other is not share]
        yield script._replace(shares=others)
        for tokens in _below(share.tokens, 1):
            cut, pair = share.tokens - tokens, (share.request, share.source)
            contexts = {n: max(0, script.contexts[n] - cut) for n in pair}
            shares = [*others, Share(share.request, share.source, tokens)]
            yield script._replace(contexts={**script.contexts, **contexts}, shares=shares)


MOVES: Sequence[Callable[[Script], Iterable[Script]]] = (
    _nothing,
    _fewer_pauses,
    _fewer_steps,
    _sooner_end,
    _fewer_requests,
    _fewer_actions,
    _reused_requests,
    _shorter_all_round,
    _less_shared,
    _shorter_contexts,
    _smaller_actions,
    _smaller_pairs,
)


def _spans(count: int) -> Iterator[tuple[int, int]]:
    """Halves, quarters and so on down to single items, each size from the end."""
    size = count
    while size > 1:
        size = (size + 1) // 2
        yield from ((max(0, end - size), end) for end in range(count, 0, -size))


def _below(value: int, least: int) -> list[int]:
    """Smallest first, so that a search ends in about as many steps as the value has bits."""
    steps = (value - (1 << bit) for bit in range(value.bit_length()))
    placed = (value % block + more for block in _BLOCKS for more in (0, block))
    return sorted({n for n in (least, least + 1, *placed, *steps) if least <= n < value})


def _made_up_for(script: Script, start: int, end: int) -> dict[int, int]:
    """The contexts that keep every later length as it is when these steps are gone."""
    before, after = script.lengths_before(start), script.lengths_before(end)
    return {n: max(0, context + after[n] - before[n]) for n, context in script.contexts.items()}


def _refilled(rest: Actions, step: Actions) -> Actions:
    """A prompt takes over the tokens that are gone, so that the step keeps its size."""
    gone = sum(action.tokens for action in step) - sum(action.tokens for action in rest)
    taker = next((action for action in rest if action.verb == "prompt"), None)
    return [
        action._replace(tokens=action.tokens + gone) if action is taker else action
        for action in rest
    ]


def _with_step(script: Script, number: int, step: Actions) -> Script:
    return script._replace(steps=[*script.steps[:number], step, *script.steps[number + 1 :]])


def _with_action(script: Script, number: int, index: int, action: Action) -> Script:
    step = script.steps[number]
    return _with_step(script, number, [*step[:index], action, *step[index + 1 :]])


def _resized(script: Script, place: _Place, size: int) -> Script:
    if isinstance(place, int):
        return script._replace(contexts={**script.contexts, place: size})
    return _with_action(script, *place, script.steps[place[0]][place[1]]._replace(tokens=size))
