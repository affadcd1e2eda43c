"""Runs one step again and again from the same start, with or without poison."""

import itertools
import traceback
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from cgcheck.core.errors import BrokenRun
from cgcheck.core.evidence import CachePosition, Poison, RowError
from cgcheck.core.secrets import message_of
from cgcheck.core.text import abridged
from cgcheck.engine.inspect import patches, poison
from cgcheck.engine.inspect.allowed_writes import AllowedWrites
from cgcheck.engine.inspect.cache_layers import Layer, memory_of
from cgcheck.engine.inspect.contrast import CONTROLS, any_on_any_rank
from cgcheck.engine.inspect.forward import Forward
from cgcheck.engine.tensors import row_errors
from cgcheck.process.channel import Channel

RunStep = Callable[[], object]
_OBJECTIONS = (ValueError, AssertionError, RuntimeError)
"""Their subclasses are for faults of the GPU, a lack of memory and failed compilations."""


class Outcome(NamedTuple):
    rows: torch.Tensor
    """The hidden states of the real tokens."""
    written: list[torch.Tensor]
    """What the step's own slots hold now, part by part."""
    found: list[torch.Tensor]
    """What they held before the run."""
    padding_rows: torch.Tensor

    @property
    def nonfinite_padding_rows(self) -> torch.Tensor:
        return ~self.padding_rows.isfinite().all(-1)

    @property
    def nonfinite_rows(self) -> torch.Tensor:
        return ~self.rows.isfinite().all(-1)

    def differences(self, other: "Outcome") -> torch.Tensor:
        pairs = (
            (self.rows, other.rows),
            *zip(self.written_beside(other), other.written, strict=True),
        )
        return ~torch.cat([_equal(one, another).all(-1) for one, another in pairs])

    def written_beside(self, other: "Outcome") -> list[torch.Tensor]:
        """What neither run has touched, such as a spare state for drafts, counts as alike."""
        if self.found is other.found:
            return self.written
        parts = zip(self.written, self.found, other.written, other.found, strict=True)
        return [b.where(_equal(a, a0) & _equal(b, b0), a) for a, a0, b, b0 in parts]


class Repeater:
    def __init__(
        self,
        forward: Forward,
        layers: list[Layer],
        allowed: AllowedWrites,
        before: torch.Tensor,
        seeded: torch.Generator,
        channel: Channel,
    ) -> None:
        """`before` is the cache as the step's forward found it."""
        self.forward, self.recorder, self.channel = forward, forward.recorder, channel
        self._layers, self._allowed = layers, allowed
        self._before, self._seeded = before, seeded
        self._memory = memory_of(layers, before.device)
        self._draws = seeded.get_state()
        self._outputs = [output.clone() for output in forward.outputs]
        self._parts, self._found = self._own_slots(before)
        self.first = self._outcome(self._found)
        self.fills_spare_memory = False
        """Takes milliseconds a run, and also reaches the tensors that C++ code makes."""

    def run(self, run_step: RunStep, poisons: Sequence[Poison] = ()) -> Outcome:
        # A forward that often waits for a shared GPU takes seconds, and a leak needs twenty.
        Channel.progress += 1
        self._seeded.set_state(self._draws)  # The same poison must give the same bits again.
        memory = self._memory
        self.reset(poison.ALL_BITS if "the graph pool" in poisons else 0)
        if "unused cache" in poisons:
            poison.poison_cache(self._layers, self._allowed, self._before, self._seeded)
            _, found = self._own_slots(memory)
        else:
            memory.copy_(self._before)
            found = self._found
        if "padding rows" in poisons:
            self.forward.inputs.poison_padding(self._seeded)
        unwritten = "unwritten memory" in poisons
        if self.fills_spare_memory:
            byte = poison.ALL_BITS if unwritten else 0
            poison.fill_free_blocks(self.recorder.allocator.spare(), byte, memory.device)
        with patches.new_tensors_hold(torch.nan if unwritten else 0):
            run_step()
        return self._outcome(found)

    def reset(self, pool_byte: int = 0) -> None:
        """Puts the inputs back as the step found them, and the output as it left it."""
        if self.forward.graphs:
            free = self.recorder.allocator.free_pool()
            poison.fill_free_blocks(free, pool_byte, self.recorder.runner.device)
        for output, values in zip(self.forward.outputs, self._outputs, strict=True):
            output.copy_(values)
        self.forward.inputs.restore()

    def repeatable(self, run_step: RunStep, expected: Outcome) -> bool:
        """A kernel that adds with atomics is not."""
        return all(self.same(self.run(run_step), expected) for _ in range(CONTROLS))

    def try_eagerly(self, may_object: bool, poisons: Sequence[Poison] = ()) -> Outcome | str:
        """Runs an eager forward, or gives the exception with which it objects to its metadata.

        It `may_object` to metadata that a server would only ever give to a graph.
        """
        try:
            result: Outcome | str = self.run(self.forward.eager, poisons)
        except _OBJECTIONS as error:
            if not may_object or type(error) not in _OBJECTIONS:
                raise
            traceback.print_exc()
            first_line = message_of(error).strip().partition("\n")[0]
            result = abridged(f"{type(error).__name__}: {first_line}".removesuffix(": "), 300)
        if len(set(self.channel.gather("an objection", isinstance(result, str)))) > 1:
            raise BrokenRun("only some ranks refuse an eager forward on their padded metadata")
        return result

    def any_of(self, *flags: torch.Tensor) -> list[bool]:
        return any_on_any_rank(self.channel, *flags)

    def same(self, one: Outcome, other: Outcome) -> bool:
        """On every rank."""
        return not self.any_of(one.differences(other))[0]

    def culprits(
        self, suspect: Callable[[], Outcome], harmless: Callable[[], Outcome], clean: Outcome
    ) -> tuple[int, ...]:
        """Of several ranks, those that change the outcome if they alone run the suspect."""
        own, count = self.channel.rank.number, self.channel.rank.count
        outcomes = (suspect() if rank == own else harmless() for rank in range(count) if count > 1)
        return tuple(rank for rank, outcome in enumerate(outcomes) if not self.same(outcome, clean))

    def worst_row(self, one: Outcome, other: Outcome) -> RowError:
        if not len(errors := _errors(row_errors, one.rows, other.rows).cpu()):
            return RowError(0, 0, 0)
        tokens = self.forward.tokens(self._allowed.queries)
        return RowError(*tokens[int(errors.argmax())], float(errors.max()))

    def requests_with(self, flags: torch.Tensor) -> tuple[int, ...]:
        """Those that have a flag on a real row, among the flags that `differences` gives."""
        tokens = self.forward.tokens(self._allowed.queries) if self._allowed.queries else []
        flagged = itertools.compress(tokens, flags[: len(tokens)].tolist())
        return tuple(sorted({request for request, _ in flagged}))

    def worst_slot(self, one: Outcome, other: Outcome) -> tuple[float, CachePosition | None]:
        worst, position, measures = 0.0, None, (layer.errors for layer in self._parts)
        parts = list(map(_errors, measures, one.written_beside(other), other.written))
        downloaded = torch.cat(parts).cpu().split([len(part) for part in parts]) if parts else ()
        for layer, errors in zip(self._parts, downloaded, strict=True):
            if len(errors) and float(errors.max()) > worst:
                slot = int(self._allowed.own(layer).numbers[int(errors.argmax())])
                worst, position = float(errors.max()), self._allowed.position(layer, slot)
        return worst, position

    def differing_layers(self, one: Outcome, other: Outcome, tolerance: float) -> list[Layer]:
        """Those whose own slots the two runs have filled differently."""
        parts = zip(self._parts, one.written_beside(other), other.written, strict=True)
        return [x for x, a, b in parts if (_errors(x.errors, a, b) > tolerance).any()]

    def _own_slots(self, memory: torch.Tensor) -> tuple[list[Layer], list[torch.Tensor]]:
        """Each part of them, and its layer."""
        layers = (layer for layer in self._layers if not layer.of_drafter)
        parts = [(x, part) for x in layers for part in x.values(memory, self._allowed.own(x))]
        return [layer for layer, _ in parts], [part for _, part in parts]

    def _outcome(self, found: list[torch.Tensor]) -> Outcome:
        _, written = self._own_slots(self._memory)
        # An idle rank's batch is made up.
        real = self.forward.batch.num_tokens if self._allowed.queries else 0
        output = self.forward.rows()
        return Outcome(output[:real], written, found, output[real:])


def _equal(one: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    return (one == other) | (one.isnan() & other.isnan())


def _errors(
    measure: Callable[..., torch.Tensor], rows: torch.Tensor, truth: torch.Tensor
) -> torch.Tensor:
    return measure(rows, truth).masked_fill(_equal(rows, truth).all(-1), 0)
