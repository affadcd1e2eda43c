"""Scenarios: steps in order, on requests that live on from step to step."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from harness.batch import MAX_REQUESTS, Shape, format_batch, parse_batch
from harness.errors import BadInput

BatchKind = Literal["decode", "mixed", "prefill", "speculative"]
IDLE = "idle"
MAX_STEPS = 1000


class Query(Struct, frozen=True):
    """What one request computes in one step: a decode or a chunk of its prompt."""

    request: int
    start: int
    count: int
    decode: bool

    @property
    def end(self) -> int:
        return self.start + self.count


class Step(Struct, frozen=True):
    """A batch. Without queries it is `idle`, vLLM's dummy run."""

    queries: tuple[Query, ...]

    @property
    def text(self) -> str:
        return format_batch([Shape(q.count, q.end) for q in self.queries]) or IDLE

    @property
    def tokens(self) -> int:
        return sum(query.count for query in self.queries)

    @property
    def kind(self) -> BatchKind:
        decodes = [query.decode for query in self.queries]
        if all(decodes):
            return "decode"
        return "mixed" if any(decodes) else "prefill"


class Scenario(Struct, frozen=True):
    name: str
    steps: tuple[Step, ...]
    about: str = ""

    @property
    def text(self) -> str:
        return ",".join(step.text for step in self.steps)

    @property
    def slug(self) -> str:
        return slug_of(self.name)

    @property
    def seed(self) -> int:
        """Depends on the steps alone, so `--batch` repeats a named scenario token for token."""
        return int.from_bytes(hashlib.sha256(self.text.encode()).digest()[:4], "little")

    @property
    def contexts(self) -> dict[int, int]:
        """How many tokens each request has before its first step."""
        contexts: dict[int, int] = {}
        for step in self.steps:
            for query in step.queries:
                contexts.setdefault(query.request, query.start)
        return contexts


def slug_of(name: str) -> str:
    """A scenario's part of a case id."""
    slug = re.sub(r"[^\w,]+", "-", name.lower()).strip("-")
    if 0 < len(slug) <= 80:
        return slug
    return f"{slug[:70]}-{hashlib.sha256(name.encode()).hexdigest()[:8]}".lstrip("-")


def short_form(name: str | None, texts: Sequence[str], about: str = "") -> Scenario:
    """A request continues the oldest one whose length is its `s - q`, or else is new."""
    if not 1 <= len(texts) <= MAX_STEPS:
        raise BadInput(f"a scenario has 1 to {MAX_STEPS} steps, not {len(texts)}")
    by_length: defaultdict[int, list[int]] = defaultdict(list)
    requests = 0
    steps = []
    for text in texts:
        queries = []
        for count, end in [] if text.strip().lower() == IDLE else parse_batch(text):
            start = end - count
            if by_length[start]:
                request = by_length[start].pop()
            else:
                request, requests = requests, requests + 1
            queries.append(Query(request, start, count, decode=count == 1 and start > 0))
        for query in queries:
            by_length[query.end].append(query.request)
        for end in {query.end for query in queries}:
            by_length[end].sort(reverse=True)
        if requests > MAX_REQUESTS:
            raise BadInput(f"a scenario has at most {MAX_REQUESTS} requests")
        steps.append(Step(tuple(queries)))
    if not steps[-1].queries:
        raise BadInput("the last step is what a case is about, so it must be a batch, not idle")
    return Scenario(name or ",".join(step.text for step in steps), tuple(steps), about)
