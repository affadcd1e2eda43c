"""Feeds a draft model the true tokens, and keeps the hidden states that it drafts from."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from harness.core.step import Query, Role, Step
from harness.scenarios.tokens import Tokens


class Drafter:
    def __init__(self, speculator: Any) -> None:
        """Must precede the capture, since the drafter's graphs include its sampling."""
        self._drafts = speculator.num_speculative_steps
        self._max_length = speculator.max_model_len
        shape, device = (self._drafts, speculator.max_num_reqs), speculator.device
        width = speculator.draft_model_config.get_hidden_size()
        self._tokens = torch.zeros(shape, dtype=torch.int64, device=device)
        self._rows = torch.zeros(*shape, width, device=device)
        self._batch: Sequence[Query] = ()
        speculator.sample_draft = self._sample

    @torch.inference_mode()
    def prepare(self, batch: Sequence[Query], tokens: Tokens) -> None:
        """`batch` is in the runner's order."""
        self._batch = batch
        ahead = [tokens.of[q.request][q.kept + 1 : q.kept + 1 + self._drafts] for q in batch]
        self._tokens[:, : len(batch)] = torch.tensor(ahead).T
        self._rows.fill_(torch.nan)

    def passes(self, sampling: set[int]) -> Iterator[tuple[Role, Step, list[Query], torch.Tensor]]:
        """For each pass: its batch, the tokens whose hidden states were used, and those states.

        vLLM ignores the drafts of a request that samples nothing, and those past the model's end.
        """
        first = [Query(q.request, q.start, q.count + 1, q.decode) for q in self._batch]
        yield "first draft", Step(tuple(first)), *self._used(sampling, range(1))
        if self._drafts > 1:
            later = [Query(q.request, q.kept + 1, 1, decode=True) for q in self._batch]
            yield "later drafts", Step(tuple(later)), *self._used(sampling, range(1, self._drafts))

    def _used(self, sampling: set[int], drafts: range) -> tuple[list[Query], torch.Tensor]:
        slots = [
            slot
            for slot, query in enumerate(self._batch)
            if query.request in sampling and query.end + self._drafts < self._max_length
        ]
        spans = [
            Query(query.request, query.kept + drafts.start, len(drafts), decode=False)
            for query in map(self._batch.__getitem__, slots)
        ]
        return spans, self._rows[drafts.start : drafts.stop, slots].transpose(0, 1).flatten(0, 1)

    def _sample(self, hidden_states: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        _positions, _slots, _temperature, _seeds, draft_step, *_ = args
        count, step = len(hidden_states), draft_step.view(1)
        self._rows[:, :count].index_copy_(0, step, hidden_states.float()[None])
        return self._tokens[:, :count].index_select(0, step)[0]
