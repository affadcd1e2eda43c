"""Has a drafter propose again from the same start, with and without poison."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from cgcheck.core.evidence import (
    DRAFT_LOGITS,
    CachePosition,
    Inspection,
    Leak,
    Poison,
    RowError,
    StrayWrite,
)
from cgcheck.core.step import Query
from cgcheck.engine.hooks import table as hooks
from cgcheck.engine.inspect import patches, poison
from cgcheck.engine.inspect.allowed_writes import AllowedWrites
from cgcheck.engine.inspect.audit import Audit
from cgcheck.engine.inspect.cache_layers import Layer
from cgcheck.engine.inspect.contrast import any_on_any_rank, blame_poisons
from cgcheck.engine.inspect.draft_sampling import cached_logits
from cgcheck.engine.inspect.proposal import Proposal
from cgcheck.engine.observe.recorder import Recorder
from cgcheck.engine.tensors import row_errors
from cgcheck.process.channel import Channel

_POISONS: tuple[Poison, ...] = (
    "padding rows",
    "unused cache",
    "the graph pool",
    "unwritten memory",
)
_NO_LOGIT = -4096


class DraftRepeater:
    """All of a drafter's passes run again, as it prepares the later ones on the GPU."""

    def __init__(
        self,
        recorder: Recorder,
        layers: list[Layer],
        before: torch.Tensor,
        seeded: torch.Generator,
        channel: Channel,
    ) -> None:
        """`before` has room for a copy of the cache."""
        self._recorder, self._runner, self._channel = recorder, recorder.runner, channel
        self._layers = [layer for layer in layers if layer.of_drafter]
        self._memory, self._before, self._seeded = layers[0].memory, before, seeded
        self._audit = Audit(self._layers, self._memory) if self._layers else None
        self._proposal: Proposal | None = None
        self.due = False
        """The next proposal is to be repeated."""
        hooks.PROPOSE.around(self._remember, on=self._runner.speculator)

    def inspect(
        self, allowed: AllowedWrites, spans: Sequence[Query], take_rows: Callable[[], torch.Tensor]
    ) -> Inspection:
        """`take_rows` gives the rows of `spans`. The cache is left as the last run has it."""

        def run(poisons: Sequence[Poison]) -> torch.Tensor:
            self._seeded.set_state(draws)
            self._run(allowed, poisons, seen)
            return take_rows()

        first, seen, draws = take_rows(), Inspection(poisoned=True), self._seeded.get_state()
        poisoned = run(_POISONS)
        if not self._channel.on_any_rank("drafts", not torch.equal(poisoned, first)):
            return seen
        clean, channel = run(()), self._channel
        leaked, varies = any_on_any_rank(
            channel, _differences(poisoned, clean), _differences(clean, first)
        )
        if not leaked:
            seen.repeatable = not varies
            return seen
        found, suspects = blame_poisons(run, _POISONS, (clean, poisoned), _differences, channel)
        seen.repeatable, seen.poison_undecided = found.repeatable, found.undecided
        seen.leaks = tuple(
            Leak(used, _worst(spans, row_errors(rows, clean)), steady is not None)
            for used, rows, steady in suspects
            if _differences(rows, clean).any()
        )
        return seen

    def _remember(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        if self.due:
            self.due, self._proposal = False, Proposal(self._runner, original, args, kwargs)
            self._before.copy_(self._memory)
        return original(*args, **kwargs)

    def _run(self, allowed: AllowedWrites, poisons: Sequence[Poison], seen: Inspection) -> None:
        assert self._proposal is not None
        Channel.progress += 1
        byte = poison.ALL_BITS if "the graph pool" in poisons else 0
        poison.fill_free_blocks(self._recorder.allocator.free_pool(), byte, self._memory.device)
        self._memory.copy_(self._before)
        if audit := "unused cache" in poisons and self._audit:
            poison.poison_cache(self._layers, allowed, self._before, self._seeded)
            audit.settle()
        if "padding rows" in poisons:
            self._poison_inputs()
        unwritten = torch.nan if "unwritten memory" in poisons else 0
        with patches.new_tensors_hold(unwritten), self._auditing_logits(allowed, seen):
            self._proposal.again()
        if audit:  # Only now does it show if a padding row writes what its old slot held anyway.
            audit.look(allowed, writes := Inspection())
            seen.stray = seen.stray or writes.stray

    @contextlib.contextmanager
    def _auditing_logits(self, allowed: AllowedWrites, seen: Inspection) -> Iterator[None]:
        """A request that sits out a step keeps its drafts, and needs their logits later."""
        if (logits := cached_logits(self._runner.speculator)) is None:
            yield
            return
        states = self._runner.req_states
        own = {states.req_id_to_index[str(query.request)] for query in allowed.queries}
        others = [slot for slot in range(len(logits)) if slot not in own]
        # A padding row may write what it wrote in the step itself, so that must not be there.
        before, logits[others] = logits[others], _NO_LOGIT
        yield
        written = (logits[others] != _NO_LOGIT).flatten(1).any(1).tolist()
        logits[others] = before
        if slots := list(itertools.compress(others, written)):
            seen.stray = seen.stray or StrayWrite(CachePosition(DRAFT_LOGITS, slots[0]), len(slots))

    def _poison_inputs(self) -> None:
        """It fills in those of its real rows, and the rest keep what an earlier step left."""
        speculator, seeded = self._runner.speculator, self._seeded
        speculator.input_buffers.input_ids.random_(0, self._runner.vocab_size, generator=seeded)
        speculator.input_buffers.positions.random_(0, speculator.max_model_len, generator=seeded)
        if (hidden_states := getattr(speculator, "hidden_states", None)) is not None:
            hidden_states.normal_(generator=seeded)


def _differences(one: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    return ~torch.isclose(one, other, rtol=0, atol=0, equal_nan=True).all(-1)


def _worst(spans: Sequence[Query], errors: torch.Tensor) -> RowError:
    tokens = [(span.request, token) for span in spans for token in range(span.start, span.end)]
    return RowError(*tokens[int(errors.argmax())], float(errors.max()))
