"""The batch grammar of vLLM's attention benchmarks: `[count]q<query>[s<sequence>]`."""

import re

from cgcheck.core.errors import BadInput
from cgcheck.core.ranks import MOST_RANKS
from cgcheck.core.step import IDLE
from cgcheck.core.text import abridged

MAX_REQUESTS = 4096
GRAMMAR = (
    "a batch is [count]q<query>[s<sequence>], joined by _, with k for 1024, "
    "as in 3q1s200 or 2q1s1k_q30; a step is a batch, idle, sleep1, sleep2, wake or reload, "
    "and | separates the batches of data-parallel ranks"
)
_GROUP = re.compile(r"(\d{1,9})?q(\d{1,9}k?)(?:s(\d{1,9}k?))?", re.ASCII)


def parse_step(text: str) -> list[tuple[int, int, int]]:
    """For each request, its data-parallel rank and its shape."""
    if len(batches := text.split("|")) > MOST_RANKS:
        raise BadInput(f"step {abridged(text, 80)!r} has batches for more than {MOST_RANKS} ranks")
    busy = ((rank, batch) for rank, batch in enumerate(batches) if batch.strip().lower() != IDLE)
    return [(rank, *shape) for rank, batch in busy for shape in parse_batch(batch)]


def parse_batch(text: str) -> list[tuple[int, int]]:
    """For each request, its new tokens, and its length once they are in."""
    shapes: list[tuple[int, int]] = []
    for group in text.lower().split("_"):
        found = _GROUP.fullmatch(group.strip())
        if not found:
            raise BadInput(f"malformed batch {abridged(text, 80)!r}: {GRAMMAR}")
        count, query = int(found[1] or 1), _size(found[2])
        sequence = _size(found[3]) if found[3] else query
        if count == 0 or query == 0:
            raise BadInput(f"batch {found[0]!r}: the count and the query must be at least 1")
        if sequence < query:
            raise BadInput(f"batch {found[0]!r}: the sequence must be at least the query")
        if len(shapes) + count > MAX_REQUESTS:
            raise BadInput(f"batch {abridged(text, 80)!r} has more than {MAX_REQUESTS} requests")
        shapes += [(query, sequence)] * count
    return shapes


def count_requests(text: str) -> int:
    """Of a step, without laying them out. It takes a malformed one too."""
    return sum(min(MAX_REQUESTS, int(found[1] or 1)) for found in _GROUP.finditer(text.lower()))


def _size(text: str) -> int:
    return int(text[:-1]) * 1024 if text.endswith("k") else int(text)
