"""Runs one step again and again from the same start, with or without poison."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from harness.engine import patches
from harness.engine.deep import poison
from harness.engine.deep.claims import Claims
from harness.engine.deep.forward import Forward
from harness.engine.deep.layers import Layer
from harness.engine.reference import row_errors
from harness.engine.stage import Stage
from harness.evidence import Place, Poison, RowError
from harness.scenario import Query

Way = Callable[[], object]
_CONTROLS = 2


class Outcome(NamedTuple):
    rows: torch.Tensor
    """The hidden states of the real tokens."""
    written: list[tuple[Layer, torch.Tensor]]
    padding_rows: torch.Tensor

    @property
    def spoilt_padding_rows(self) -> torch.Tensor:
        return ~self.padding_rows.isfinite().all(-1)

    @property
    def spoilt_rows(self) -> torch.Tensor:
        return ~self.rows.isfinite().all(-1)

    def same_rows(self, other: "Outcome") -> bool:
        return not self.row_differences(other).any()

    def row_differences(self, other: "Outcome") -> torch.Tensor:
        return ~_equal_rows(self.rows, other.rows)

    def same(self, other: "Outcome") -> bool:
        return not self.differences(other).any()

    def differences(self, other: "Outcome") -> torch.Tensor:
        pairs = zip(self.written, other.written, strict=True)
        parts = [_equal_rows(a, b) for (_, a), (_, b) in pairs]
        return ~torch.cat([_equal_rows(self.rows, other.rows), *parts])


class Trials:
    def __init__(
        self,
        stage: Stage,
        layers: list[Layer],
        claims: Claims,
        before: torch.Tensor,
        seeded: torch.Generator,
    ) -> None:
        """`before` is the cache as the step's forward found it."""
        self._stage, self._layers, self._claims = stage, layers, claims
        self._before, self._seeded = before, seeded
        self.forward = Forward(stage.runner, stage.recorder)
        batch = self.forward.batch
        self._as_given = [(t, t.clone()) for t in (batch.input_ids, batch.positions)]
        self._output = self.forward.output.clone()
        self.first = self._outcome()

    def run(self, way: Way, poisons: Sequence[Poison] = ()) -> Outcome:
        runner = self._stage.runner
        self.reset(poison.ALL_BITS if "the graph pool" in poisons else 0)
        if "unused cache" in poisons:
            poison.poison_cache(self._layers, self._claims, self._before, self._seeded)
        else:
            self._layers[0].memory.copy_(self._before)
        if "padding rows" in poisons:
            poison.poison_padding(runner, self.forward.batch, self._seeded)
        with patches.new_tensors_hold(torch.nan if "unwritten memory" in poisons else 0):
            way()
        return self._outcome()

    def reset(self, pool_byte: int = 0) -> None:
        """Puts the inputs and the output back as the step left them."""
        if self.forward.graphs:
            free = self._stage.allocator.free_pool()
            poison.fill_free_pool(free, pool_byte, self._stage.runner.device)
        for tensor, values in (*self._as_given, (self.forward.output, self._output)):
            tensor.copy_(values)

    def repeatable(self, way: Way, expected: Outcome) -> bool:
        """A kernel that adds with atomics is not."""
        return all(self.run(way).same(expected) for _ in range(_CONTROLS))

    def worst_row(self, one: Outcome, other: Outcome, queries: Sequence[Query]) -> RowError:
        by_name = {str(query.request): query for query in queries}
        batch = [by_name[name] for name in self.forward.batch.req_ids]
        tokens = [(q.request, token) for q in batch for token in range(q.start, q.end)]
        errors = _errors(one.rows, other.rows).cpu()
        return RowError(*tokens[int(errors.argmax())], float(errors.max()))

    def worst_slot(self, one: Outcome, other: Outcome) -> tuple[float, Place | None]:
        worst, place = 0.0, None
        pairs = zip(one.written, other.written, strict=True)
        parts = [_errors(rows, truth) for (_, rows), (_, truth) in pairs]
        downloaded = torch.cat(parts).cpu().split([len(part) for part in parts])
        for (layer, _), errors in zip(one.written, downloaded, strict=True):
            if len(errors) and float(errors.max()) > worst:
                slot = int(self._claims.own(layer).numbers[int(errors.argmax())])
                worst, place = float(errors.max()), self._claims.place(layer, slot)
        return worst, place

    def _outcome(self) -> Outcome:
        written = [
            (layer, part)
            for layer in self._layers
            if not layer.of_drafter
            for part in layer.values(self._claims.own(layer))
        ]
        output, real = self.forward.output.clone(), self.forward.batch.num_tokens
        return Outcome(output[:real], written, output[real:])


def _equal_rows(one: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    return ((one == other) | (one.isnan() & other.isnan())).all(-1)


def _errors(rows: torch.Tensor, truth: torch.Tensor) -> torch.Tensor:
    return row_errors(rows, truth).masked_fill(_equal_rows(rows, truth), 0)
