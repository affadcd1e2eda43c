"""Runs one step again and again from the same start, with or without poison."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from harness.core.evidence import CachePosition, Poison, RowError
from harness.engine.inspect import patches, poison
from harness.engine.inspect.allowed_writes import AllowedWrites
from harness.engine.inspect.cache_layers import Layer
from harness.engine.inspect.forward import Forward
from harness.engine.observe.recorder import Recorder
from harness.engine.tensors import row_errors

RunStep = Callable[[], object]
_CONTROLS = 2


class Outcome(NamedTuple):
    rows: torch.Tensor
    """The hidden states of the real tokens."""
    written: list[tuple[Layer, torch.Tensor]]
    padding_rows: torch.Tensor

    @property
    def nonfinite_padding_rows(self) -> torch.Tensor:
        return ~self.padding_rows.isfinite().all(-1)

    @property
    def nonfinite_rows(self) -> torch.Tensor:
        return ~self.rows.isfinite().all(-1)

    def row_differences(self, other: "Outcome") -> torch.Tensor:
        return ~_equal_rows(self.rows, other.rows)

    def same(self, other: "Outcome") -> bool:
        return not self.differences(other).any()

    def differences(self, other: "Outcome") -> torch.Tensor:
        pairs = zip(self.written, other.written, strict=True)
        parts = [_equal_rows(a, b) for (_, a), (_, b) in pairs]
        return ~torch.cat([_equal_rows(self.rows, other.rows), *parts])


class Repeater:
    def __init__(
        self,
        recorder: Recorder,
        layers: list[Layer],
        allowed: AllowedWrites,
        before: torch.Tensor,
        seeded: torch.Generator,
    ) -> None:
        """`before` is the cache as the step's forward found it."""
        self.recorder, self._layers, self._allowed = recorder, layers, allowed
        self._before, self._seeded = before, seeded
        self.forward = Forward(recorder)
        batch = self.forward.batch
        self._as_given = [(t, t.clone()) for t in (batch.input_ids, batch.positions)]
        self._output = self.forward.output.clone()
        self.first = self._outcome()

    def run(self, run_step: RunStep, poisons: Sequence[Poison] = ()) -> Outcome:
        runner = self.recorder.runner
        self.reset(poison.ALL_BITS if "the graph pool" in poisons else 0)
        if "unused cache" in poisons:
            poison.poison_cache(self._layers, self._allowed, self._before, self._seeded)
        else:
            self._layers[0].memory.copy_(self._before)
        if "padding rows" in poisons:
            poison.poison_padding(runner, self.forward.batch, self._seeded)
        with patches.new_tensors_hold(torch.nan if "unwritten memory" in poisons else 0):
            run_step()
        return self._outcome()

    def reset(self, pool_byte: int = 0) -> None:
        """Puts the inputs and the output back as the step left them."""
        if self.forward.graphs:
            free = self.recorder.allocator.free_pool()
            poison.fill_free_pool(free, pool_byte, self.recorder.runner.device)
        for tensor, values in (*self._as_given, (self.forward.output, self._output)):
            tensor.copy_(values)

    def repeatable(self, run_step: RunStep, expected: Outcome) -> bool:
        """A kernel that adds with atomics is not."""
        return all(self.run(run_step).same(expected) for _ in range(_CONTROLS))

    def worst_row(self, one: Outcome, other: Outcome) -> RowError:
        by_name = {str(query.request): query for query in self._allowed.queries}
        batch = [by_name[name] for name in self.forward.batch.req_ids]
        tokens = [(q.request, token) for q in batch for token in range(q.start, q.end)]
        errors = _errors(one.rows, other.rows).cpu()
        return RowError(*tokens[int(errors.argmax())], float(errors.max()))

    def worst_slot(self, one: Outcome, other: Outcome) -> tuple[float, CachePosition | None]:
        worst, position = 0.0, None
        pairs = zip(one.written, other.written, strict=True)
        parts = [_errors(rows, truth) for (_, rows), (_, truth) in pairs]
        downloaded = torch.cat(parts).cpu().split([len(part) for part in parts])
        for (layer, _), errors in zip(one.written, downloaded, strict=True):
            if len(errors) and float(errors.max()) > worst:
                slot = int(self._allowed.own(layer).numbers[int(errors.argmax())])
                worst, position = float(errors.max()), self._allowed.position(layer, slot)
        return worst, position

    def _outcome(self) -> Outcome:
        written = [
            (layer, part)
            for layer in self._layers
            if not layer.of_drafter
            for part in layer.values(self._allowed.own(layer))
        ]
        output, real = self.forward.output.clone(), self.forward.batch.num_tokens
        return Outcome(output[:real], written, output[real:])


def _equal_rows(one: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    return ((one == other) | (one.isnan() & other.isnan())).all(-1)


def _errors(rows: torch.Tensor, truth: torch.Tensor) -> torch.Tensor:
    return row_errors(rows, truth).masked_fill(_equal_rows(rows, truth), 0)
