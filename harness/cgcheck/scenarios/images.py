"""Where the prompts of a scenario have images, on an engine that takes them."""

import itertools
import random
from collections import defaultdict
from collections.abc import Iterator

from cgcheck.core.limits import Limits
from cgcheck.scenarios.scenario import Scenario
from cgcheck.scenarios.schedule import schedule

ROWS = 2
"""Of an image's grid of tokens."""
_MOST_COLUMNS = 32
_TEXT_ONLY = 3
"""Every third request has no image."""
_ROOM_FOR_TWO = 16


def image_spans(scenario: Scenario, limits: Limits) -> dict[int, list[range]]:
    """No step cuts an image, since its tokens may attend to each other in both directions."""
    # The solo truth's chunks end at these, and a served request needs room for its output.
    everywhere = range(0, limits.max_model_len, limits.max_num_batched_tokens)
    cuts: defaultdict[int, set[int]] = defaultdict(lambda: {*everywhere, limits.max_model_len - 2})
    prompts: dict[int, int] = {}
    decoded: dict[int, int] = {}
    for scheduled in schedule(scenario, limits):
        for query in scheduled.step.queries:
            cuts[query.request] |= {query.start, query.end}
            prompts[query.request] = max(query.end, prompts.get(query.request, 0))
            if query.decode:
                decoded[query.request] = min(query.start, decoded.get(query.request, query.start))
    sharing = {request for share in scenario.shares for request in (share.request, share.source)}
    shared = set().union(*(cuts[request] for request in sharing))
    seeded = random.Random(scenario.seed)
    spans: dict[int, list[range]] = {}
    for request, length in (prompts | decoded).items():
        if (request + 1) % _TEXT_ONLY:
            ends = sorted(at for at in (shared if request in sharing else cuts[request]))
            pieces = (range(*two) for two in itertools.pairwise(ends) if two[1] <= length)
            spans[request] = [span for piece in pieces for span in _within(piece, seeded)]
    return spans


def _within(piece: range, seeded: random.Random) -> Iterator[range]:
    """Each has text on both sides."""
    half = len(piece) // 2
    for part in (piece[:half], piece[half:]) if len(piece) >= _ROOM_FOR_TWO else (piece,):
        if most := min(len(room := part[1:-1]) // ROWS, _MOST_COLUMNS):
            size = ROWS * seeded.randint(1, most)
            yield room[seeded.randint(0, len(room) - size) :][:size]
