"""Steps: what each request computes in one forward, and which forward of a case that is."""

import functools
import itertools
from collections.abc import Mapping
from typing import Literal

from msgspec import Struct

BatchKind = Literal["decode", "mixed", "prefill", "speculative"]
Role = Literal["target", "first draft", "later drafts", "parallel drafts"]
"""A drafter reads the step's tokens and then decodes one at a time, or drafts all in one pass."""
Pause = Literal["sleep1", "sleep2", "wake", "reload"]
IDLE = "idle"


class Query(Struct, frozen=True, omit_defaults=True):
    """What one request computes in one step: a decode with its drafts, or a chunk of its prompt."""

    request: int
    start: int
    count: int
    decode: bool
    rejected: int = 0
    placeholders: bool = False
    """Its first token is a new request's last prompt token, which vLLM pads with drafts."""

    @property
    def end(self) -> int:
        return self.start + self.count

    @property
    def kept(self) -> int:
        """The request's length once the rejected drafts are gone."""
        return self.end - self.rejected

    @property
    def drafts(self) -> int:
        return self.count - 1 if self.decode else 0

    @property
    def without_placeholders(self) -> "Query":
        """Their rows are padding, for which vLLM need not even set positions."""
        return Query(self.request, self.start, 1, decode=False) if self.placeholders else self

    @property
    def runs_as_decode(self) -> bool:
        """So does one prompt token on a context."""
        if self.placeholders or not self.decode:
            return self.start > 0 and self.count - self.drafts == 1
        return True


class Step(Struct, frozen=True, omit_defaults=True, dict=True):
    """A batch. Without queries it is `idle`, vLLM's dummy run."""

    queries: tuple[Query, ...]
    preempted: tuple[int, ...] = ()
    """The requests that lose their blocks just before this step."""
    pauses: tuple[Pause, ...] = ()
    """What the engine goes through before this step. No request lives through them."""

    @functools.cached_property
    def text(self) -> str:
        """The shortest spelling in the batch grammar, so that equal batches have equal names."""
        groups = []
        for (query, end), alike in itertools.groupby((q.count, q.end) for q in self.queries):
            count = len(list(alike))
            groups.append(
                f"{count if count > 1 else ''}q{query}" + (f"s{end}" if end > query else "")
            )
        return ",".join([*self.pauses, "_".join(groups) or IDLE])

    def split(self, homes: Mapping[int, int], ranks: int) -> tuple["Step", ...]:
        """The batch of each data-parallel rank. `homes` has each request's rank."""
        return tuple(
            Step(
                tuple(query for query in self.queries if homes[query.request] == rank),
                tuple(request for request in self.preempted if homes[request] == rank),
                self.pauses,
            )
            for rank in range(ranks)
        )

    @functools.cached_property
    def tokens(self) -> int:
        return sum(query.count for query in self.queries)

    @functools.cached_property
    def uniform(self) -> int | None:
        """The query length, if this is a uniform decode."""
        counts = {query.count for query in self.queries}
        decodes = all(query.runs_as_decode for query in self.queries)
        return counts.pop() if decodes and len(counts) == 1 else None

    @functools.cached_property
    def kind(self) -> BatchKind:
        decodes = [query.decode for query in self.queries]
        if all(decodes) and self.uniform:
            return "decode" if self.uniform == 1 else "speculative"
        return "mixed" if any(decodes) else "prefill"


class StepId(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    number: int
    count: int = 0
    """How many such steps the case has; 0 while vLLM's own scheduler is still making them."""
    context: bool = False
    """It only prefills what the scenario's own steps build on."""
    role: Role = "target"
    drafter: int = 0
    """Which of the engine's drafters ran, unless the role is the target's."""
    rank: int | None = None
    """None on an engine of one rank."""

    @property
    def is_scenario_step(self) -> bool:
        return self.role == "target" and not self.context

    @property
    def is_last(self) -> bool:
        return self.number == self.count and not self.context

    @property
    def label(self) -> str:
        total = self.count or "vLLM's own scheduler"
        parts = [f"{'context' if self.context else 'step'} {self.number} of {total}"]
        if self.role != "target":
            drafter = f"drafter {self.drafter}" if self.drafter else "the drafter"
            parts.append(f"{drafter}'s {self.role}")
        if self.rank is not None:
            parts.append(f"rank {self.rank}")
        return ", ".join(parts)
