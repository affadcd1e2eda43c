"""Keeps the rows of sampled requests, until the same requests come alone."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import torch

from cgcheck.core.live import SAMPLED, LiveBatch
from cgcheck.engine.inspect.live.step import RepeatedStep

_ROWS_A_STEP, _REQUESTS = 64, 128
"""Only a long chunk's last rows are kept, and only the latest requests."""


class KeptRow(NamedTuple):
    batch: LiveBatch
    request: int
    """Its place in that batch."""
    position: int
    values: torch.Tensor
    before: LiveBatch | None = None
    """Its request's previous step."""


class Match(NamedTuple):
    """A row of a request that is alone, and the same token's row among other requests."""

    row: int
    batched: KeptRow
    on_context: bool

    @property
    def in_first_chunks(self) -> bool:
        """Neither of the two rows has read the KV cache of an earlier step."""
        return not (self.on_context or self.batched.batch.starts[self.batched.request])


class _History:
    def __init__(self) -> None:
        self.tokens: dict[int, int] = {}
        self.rows: dict[int, KeptRow] = {}
        self.latest: LiveBatch | None = None
        self.context = 0
        """The tokens that its latest step has read from the KV cache."""
        self.settled = 0
        """The tokens before this position cannot be drafts that await their verdict."""

    def forget_from(self, start: int) -> None:
        """A step that goes back follows rejected drafts, or a preemption."""
        self.context = start
        while self.tokens and (last := next(reversed(self.tokens))) >= start:
            del self.tokens[last]
            self.rows.pop(last, None)


class Samples:
    def __init__(self) -> None:
        self._histories: defaultdict[tuple[str, str], _History] = defaultdict(_History)

    def follow(self, batch: LiveBatch, step: RepeatedStep) -> list[Match]:
        """Takes in a step, and gives those of its rows that were computed before."""
        tags = {place: SAMPLED.search(name) for place, name in enumerate(step.batch.req_ids)}
        if not any(tags.values()) or "final" not in step.first:
            return []
        # With adaptive verification, only the GPU knows where each request's rows begin.
        numbers = (*step.inputs.kept, step.batch.query_start_loc)
        copies = torch.cat(numbers).cpu().split([len(each) for each in numbers])
        tokens, positions, starts = (each.tolist() for each in copies)
        among, matches = {row: number for number, row in enumerate(step.places)}, list[Match]()
        for place, tag in tags.items():
            if not (tag and (span := range(*starts[place : place + 2]))):
                continue
            # The host knows where a prompt's chunk belongs, but not how many drafts were accepted.
            on_the_host = int(step.batch.num_computed_tokens_np[place])
            start = on_the_host if batch.prompting[place] else positions[span[0]]
            history = self._histories[tag[1], tag[2]]
            history.forget_from(start)
            history.settled = max(start, batch.prompt_lengths[place])
            history.tokens |= {start + n: tokens[row] for n, row in enumerate(span)}
            rows = {start + n: among[row] for n, row in enumerate(span) if row in among}
            if tag[1] == "alone":
                batched = self._histories["batched", tag[2]]
                matches += _matches(batched, history, rows, bool(batch.prompting[place]))
                continue
            last = dict(list(rows.items())[-_ROWS_A_STEP:])
            for position, values in zip(
                last, step.first["final"][[*last.values()]].cpu(), strict=True
            ):
                history.rows[position] = KeptRow(batch, place, position, values, history.latest)
            history.latest = batch
        while len(self._histories) > _REQUESTS:
            del self._histories[next(iter(self._histories))]
        return matches


def _matches(
    batched: _History, alone: _History, rows: dict[int, int], is_prompt: bool
) -> Iterator[Match]:
    """Up to the first token that differs, as rounding may change what a request generates.

    A prompt holds the tokens that the server has answered with. If the server went on from any
    others, such as rejected drafts, that is a fault, and their rows show it.
    """
    others = (at for at, token in alone.tokens.items() if batched.tokens.get(at, token) != token)
    end = next((at for at in others if not is_prompt or at >= batched.settled), None)
    for position, row in rows.items():
        if position in batched.rows and (end is None or position < end):
            yield Match(row, batched.rows[position], alone.context > 0)
