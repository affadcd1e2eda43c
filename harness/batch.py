"""The batch grammar of vLLM's attention benchmarks: `[count]q<query>[s<sequence>]`."""

import re
from typing import NamedTuple

from harness.errors import BadInput

MAX_REQUESTS = 4096
GRAMMAR = (
    "a batch is [count]q<query>[s<sequence>], joined by _, with k for 1024, "
    "as in 3q1s200 or 2q1s1k_q30; a step is a batch or idle"
)
_GROUP = re.compile(r"(\d{1,9})?q(\d{1,9}k?)(?:s(\d{1,9}k?))?", re.ASCII)


class Shape(NamedTuple):
    """One request of a batch: its new tokens, and its length once they are in."""

    query: int
    sequence: int


def parse_batch(text: str) -> list[Shape]:
    shapes: list[Shape] = []
    for group in text.lower().split("_"):
        found = _GROUP.fullmatch(group.strip())
        if not found:
            raise BadInput(f"malformed batch {_shortened(text)!r}: {GRAMMAR}")
        count, query = int(found[1] or 1), _size(found[2])
        sequence = _size(found[3]) if found[3] else query
        if count == 0 or query == 0:
            raise BadInput(f"batch {found[0]!r}: the count and the query must be at least 1")
        if sequence < query:
            raise BadInput(f"batch {found[0]!r}: the sequence must be at least the query")
        if len(shapes) + count > MAX_REQUESTS:
            raise BadInput(f"batch {_shortened(text)!r} has more than {MAX_REQUESTS} requests")
        shapes += [Shape(query, sequence)] * count
    return shapes


def format_batch(shapes: list[Shape]) -> str:
    """The shortest spelling without `k`, so that equal batches have equal names."""
    groups: list[tuple[int, Shape]] = []
    for shape in shapes:
        count = groups.pop()[0] if groups and groups[-1][1] == shape else 0
        groups.append((count + 1, shape))
    return "_".join(
        f"{count if count > 1 else ''}q{query}{f's{sequence}' if sequence > query else ''}"
        for count, (query, sequence) in groups
    )


def _size(text: str) -> int:
    return int(text[:-1]) * 1024 if text.endswith("k") else int(text)


def _shortened(text: str) -> str:
    return text if len(text) <= 80 else text[:77] + "..."
