"""Scenarios, whose requests live on from step to step, and their short form."""

import functools
import hashlib
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from cgcheck.core.engine_changes import EngineChanges
from cgcheck.core.errors import BadInput
from cgcheck.core.step import Query, Step
from cgcheck.scenarios.grammar import MAX_REQUESTS, parse_step
from cgcheck.scenarios.pauses import check_pauses, with_pauses

MAX_STEPS = 1000
_CUT_BEHIND_A_WORD = re.compile(r"[\w,-]{69}--[0-9a-f]{8}")


class Share(Struct, frozen=True):
    """A request that begins with the tokens of another, and finds them in the prefix cache."""

    request: int
    source: int
    tokens: int


class Inputs(Struct, frozen=True):
    """What a request brings beside its tokens."""

    request: int
    pair: int = 0
    """Where the second text of a pair begins, for a pooling model."""
    audio: int = 0
    """How many rows its encoder puts out, for an encoder-decoder."""


class Scenario(Struct, frozen=True, omit_defaults=True, dict=True):
    name: str
    steps: tuple[Step, ...]
    about: str = ""
    shares: tuple[Share, ...] = ()
    engine: EngineChanges | None = None
    file: str = ""
    """The user's file that it came from."""
    ranks: tuple[int, ...] = ()
    """By request, the data-parallel rank that serves it, if the scenario says."""
    inputs: tuple[Inputs, ...] = ()

    @functools.cached_property
    def layouts(self) -> dict[int, Any]:
        """By the tokens that a step may have, what `schedule` has made of this scenario."""
        return {}

    @property
    def least_ranks(self) -> int:
        """The data-parallel ranks that it needs."""
        return max(2, 1 + max(self.ranks)) if self.ranks else 1

    @functools.cached_property
    def text(self) -> str:
        homes, count, texts = dict(enumerate(self.ranks)), self.least_ranks, []
        for step in self.steps:
            batches = step.split(homes, count) if homes and step.queries else [step]
            texts += [*step.pauses, "|".join(Step(batch.queries).text for batch in batches)]
        return ",".join(texts)

    @property
    def is_short(self) -> bool:
        """Whether `text` says all that there is to say about it."""
        try:
            spelt = short_form(None, self.text.split(","))
        except BadInput:
            return False
        same = (spelt.steps, spelt.ranks) == (self.steps, self.ranks)
        return same and not (self.shares or self.engine or self.inputs)

    @functools.cached_property
    def drafts(self) -> int:
        return max(query.drafts for step in self.steps for query in step.queries)

    @functools.cached_property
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
    slug = re.sub(r"[^\w,]+", "-", unicodedata.normalize("NFC", name).lower()).strip("-")
    if 0 < len(slug) <= 80:
        return slug
    return f"{slug[:70]}-{hashlib.sha256(name.encode()).hexdigest()[:8]}".lstrip("-")


def slug_meant_by(given: str) -> str:
    """It is a name or a slug. One that was cut behind a word has a run of dashes."""
    return given if _CUT_BEHIND_A_WORD.fullmatch(given) else slug_of(given)


def short_form(name: str | None, texts: Sequence[str], about: str = "") -> Scenario:
    """A request continues its rank's oldest one whose length is its `s - q`, or else is new."""
    check_step_count(len(texts))
    by_length: defaultdict[tuple[int, int], list[int]] = defaultdict(list)
    homes: list[int] = []
    steps = []
    for pauses, text in with_pauses(texts):
        if pauses:
            by_length.clear()
        queries = []
        for rank, count, end in parse_step(text):
            start = end - count
            if by_length[rank, start]:
                request = by_length[rank, start].pop()
            else:
                request = len(homes)
                homes.append(rank)
            queries.append(Query(request, start, count, decode=count == 1 and start > 0))
        for query in queries:
            by_length[homes[query.request], query.end].append(query.request)
        for key in {(homes[query.request], query.end) for query in queries}:
            by_length[key].sort(reverse=True)
        if len(homes) > MAX_REQUESTS:
            raise BadInput(f"a scenario has at most {MAX_REQUESTS} requests")
        steps.append(Step(tuple(queries), pauses=pauses))
    check_last_step(steps[-1])
    check_pauses(steps)
    placed = any("|" in text for text in texts)
    scenario = Scenario("", tuple(steps), about, ranks=tuple(homes) * placed)
    return replace(scenario, name=name or scenario.text)


def check_step_count(count: int) -> None:
    if not 1 <= count <= MAX_STEPS:
        raise BadInput(f"a scenario has 1 to {MAX_STEPS} steps, not {count}")


def check_last_step(step: Step) -> None:
    if not step.queries:
        raise BadInput("the last step is what a case is about, so it must be a batch, not idle")
