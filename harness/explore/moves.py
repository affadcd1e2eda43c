"""The edits that a scenario is shrunk by. Each gives its boldest candidates first."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

from harness.explore.script import Act, Acts, Script
from harness.scenario import Share

_Place = int | tuple[int, int]
"""A request's context, or an act within a step."""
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
        full = max(act.tokens for act in last)
        filled = [
            act._replace(tokens=full, rejected=act.rejected + full - act.tokens)
            if act.verb == "decode" and act.tokens < full
            else act
            for act in step
        ]
        yield script._replace(steps=[*earlier, filled])


def _fewer_requests(script: Script) -> Iterator[Script]:
    requests = script.requests
    for start, end in _spans(len(requests)):
        gone = set(requests[start:end])
        rests = [([act for act in step if act.request not in gone], step) for step in script.steps]
        yield script._replace(steps=[rest for rest, step in rests if rest or not step])
        yield script._replace(steps=[_refilled(*pair) for pair in rests if pair[0] or not pair[1]])


def _reused_requests(script: Script) -> Iterator[Script]:
    """One request does the work of another."""
    if len(script.requests) > _MOST_PAIRED:
        return
    for kept, gone in itertools.permutations(script.requests, 2):
        steps = [
            [act._replace(request=kept) if act.request == gone else act for act in step]
            for step in script.steps
        ]
        yield script._replace(steps=steps)


def _fewer_acts(script: Script) -> Iterator[Script]:
    for number, step in enumerate(script.steps):
        for start, end in _spans(len(step)):
            if rest := [*step[:start], *step[end:]]:
                lengths = _made_up_for(script, number, number + 1)
                contexts = {act.request: lengths[act.request] for act in step[start:end]}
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
        sizes += [(act.tokens, (number, i)) for i, act in enumerate(step) if act.verb == "prompt"]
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


def _smaller_acts(script: Script) -> Iterator[Script]:
    for number, step in enumerate(script.steps):
        for index, act in enumerate(step):
            for tokens in _below(act.tokens, 1):
                smaller = act._replace(tokens=tokens, rejected=min(act.rejected, tokens - 1))
                edited = _with_act(script, number, index, smaller)
                yield edited
                context = script.contexts[act.request] + act.tokens - tokens
                yield _resized(edited, act.request, context)
            for rejected in range(act.rejected):
                yield _with_act(script, number, index, act._replace(rejected=rejected))
            if act.verb == "prompt" and act.tokens == 1:
                yield _with_act(script, number, index, act._replace(verb="decode"))


def _less_shared(script: Script) -> Iterator[Script]:
    for share in script.shares:
        others = [other for other in script.shares if other is not share]
        yield script._replace(shares=others)
        for tokens in _below(share.tokens, 1):
            cut, pair = share.tokens - tokens, (share.request, share.source)
            contexts = {n: max(0, script.contexts[n] - cut) for n in pair}
            shares = [*others, Share(share.request, share.source, tokens)]
            yield Script({**script.contexts, **contexts}, script.steps, shares)


MOVES: Sequence[Callable[[Script], Iterable[Script]]] = (
    _nothing,
    _fewer_steps,
    _sooner_end,
    _fewer_requests,
    _fewer_acts,
    _reused_requests,
    _shorter_all_round,
    _less_shared,
    _shorter_contexts,
    _smaller_acts,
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


def _refilled(rest: Acts, step: Acts) -> Acts:
    """A prompt takes over the tokens that are gone, so that the step keeps its size."""
    gone = sum(act.tokens for act in step) - sum(act.tokens for act in rest)
    taker = next((act for act in rest if act.verb == "prompt"), None)
    return [act._replace(tokens=act.tokens + gone) if act is taker else act for act in rest]


def _with_step(script: Script, number: int, step: Acts) -> Script:
    return script._replace(steps=[*script.steps[:number], step, *script.steps[number + 1 :]])


def _with_act(script: Script, number: int, index: int, act: Act) -> Script:
    step = script.steps[number]
    return _with_step(script, number, [*step[:index], act, *step[index + 1 :]])


def _resized(script: Script, place: _Place, size: int) -> Script:
    if isinstance(place, int):
        return script._replace(contexts={**script.contexts, place: size})
    return _with_act(script, *place, script.steps[place[0]][place[1]]._replace(tokens=size))
