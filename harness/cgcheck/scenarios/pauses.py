"""What an engine does between batches: it sleeps, wakes, or loads other weights."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar, get_args

from cgcheck.core.errors import BadInput
from cgcheck.core.step import Pause, Step

_Entry = TypeVar("_Entry")
_WORDS: dict[str, Pause] = {"sleep": "sleep1", **{word: word for word in get_args(Pause)}}
_ORDER = re.compile(r"(sleep1,wake,|sleep2,wake,reload,|reload,)*")


def with_pauses(entries: Iterable[_Entry]) -> Iterator[tuple[tuple[Pause, ...], _Entry]]:
    """The other entries of `steps`, each with the pauses that come before it."""
    pauses: list[Pause] = []
    for entry in entries:
        if isinstance(entry, str) and (word := _WORDS.get("".join(entry.lower().split()))):
            pauses.append(word)
            continue
        if not _ORDER.fullmatch("".join(f"{pause}," for pause in pauses)):
            raise BadInput(
                "`wake` follows each sleep and nothing else, and `reload` follows the `wake` of a "
                "`sleep2`, which discards the weights"
            )
        yield tuple(pauses), entry
        pauses = []
    if pauses:
        raise BadInput(f"a batch must follow `{pauses[-1]}`")


def stretches(steps: Sequence[Step]) -> list[Sequence[Step]]:
    """The steps from each pause to the next."""
    starts = [0, *(number for number, step in enumerate(steps) if number and step.pauses)]
    return [steps[start:end] for start, end in itertools.pairwise([*starts, len(steps)])]


def reloads_before(steps: Sequence[Step]) -> dict[int, int]:
    """For each request, how often the weights have been reloaded when it runs."""
    counts = itertools.accumulate(step.pauses.count("reload") for step in steps)
    return {
        q.request: count for step, count in zip(steps, counts, strict=True) for q in step.queries
    }


def check_pauses(steps: Sequence[Step], sharing: Iterable[tuple[int, int]] = ()) -> None:
    """`sharing` are the pairs of requests that have a prefix in common."""
    if idle := next((step for step in steps if step.pauses and not step.queries), None):
        raise BadInput(f"a batch must follow `{idle.pauses[-1]}`, not idle")
    homes: dict[int, int] = {}
    crosses = False
    for number, stretch in enumerate(stretches(steps)):
        for step in stretch:
            for request in (*step.preempted, *(query.request for query in step.queries)):
                crosses |= homes.setdefault(request, number) != number
    if crosses or any(homes[one] != homes[other] for one, other in sharing):
        raise BadInput("a sleep or a reload empties the cache, so no request or prefix outlives it")
