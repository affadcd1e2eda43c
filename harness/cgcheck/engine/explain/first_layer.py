"""Finds the first layer whose output is wrong."""

import contextlib
import re
from typing import NamedTuple

import torch

from cgcheck.core.step import Query
from cgcheck.engine.drive.driven_engine import DrivenEngine
from cgcheck.engine.explain.held_step import HeldStep
from cgcheck.engine.inspect.layer_outputs import Taps, uncompiled
from cgcheck.engine.inspect.repeater import Outcome
from cgcheck.engine.models.truths import Truths
from cgcheck.engine.tensors import row_errors
from cgcheck.scenarios.tokens import Tokens

_SHARE_OF_THE_TOLERANCE, _SHARE_OF_THE_ERROR = 0.5, 0.1
"""Later layers can enlarge an error, so an earlier one need only have this much."""


class Run(NamedTuple):
    rows: torch.Tensor
    layers: torch.Tensor | None
    """Each one's rows. A graph has them only if it was captured with taps."""


class LayerRuns(NamedTuple):
    names: list[str]
    as_dispatched: Run
    eager: Run | None
    """None if the backend refuses an eager forward on padded metadata."""
    worst: Query
    row: int
    token: int
    truth: torch.Tensor
    """That of the worst row."""
    by_the_cache: int
    """The first layer that a graph gets wrong, if an eager forward is right."""


def run_with_taps(step: HeldStep, in_graphs: Taps | None) -> LayerRuns:
    repeater, runner = step.repeater, step.repeater.recorder.runner
    first, count = repeater.first, len(repeater.first.rows)
    dispatched = Run(first.rows, in_graphs.rows[:, :count].clone() if in_graphs else None)
    eager, by_the_cache = None, 0
    with (
        Taps.of_runner(runner, len(step.forward.output)) as taps,
        uncompiled(runner.get_model()),
        contextlib.suppress(ValueError, AssertionError),
    ):
        outcome = repeater.run(step.forward.eager)
        eager = Run(outcome.rows, taps.rows[:, :count].clone())
        by_the_cache = _before_the_first_wrong_cache(step, outcome, len(taps.names))
    row = int(step.errors(first.rows).argmax())
    request, token = step.forward.tokens(step.queries)[row]
    worst = next(query for query in step.queries if query.request == request)
    truth = step.truth_of(row)
    return LayerRuns(taps.names, dispatched, eager, worst, row, token, truth, by_the_cache)


def _before_the_first_wrong_cache(step: HeldStep, right: Outcome, layers: int) -> int:
    """A layer caches what the one before it has put out. A state is also the layer's own work."""
    differing = step.repeater.differing_layers(step.repeater.first, right, step.tolerance)
    numbered = ((re.search(r"\b\d+\b", layer.name), layer.by_token) for layer in differing)
    earlier = (max(0, int(number[0]) - by_token) for number, by_token in numbered if number)
    return min(earlier, default=layers - 1)


@torch.inference_mode()
def first_wrong_layer(
    runs: LayerRuns, tokens: Tokens, engine: DrivenEngine, truths: Truths, tolerance: float
) -> str:
    """Comes after the pass, since it needs the engine for a truth."""

    def error_of(rows: torch.Tensor, row: int) -> float:
        return max(engine.channel.gather("an error", float(row_errors(rows[row], runs.truth))))

    if not runs.names or (error := error_of(runs.as_dispatched.rows, runs.row)) <= tolerance:
        return ""
    layers = runs.as_dispatched.layers
    if layers is None:
        if not runs.eager:
            return ""
        if error_of(runs.eager.rows, runs.row) <= tolerance:
            return runs.names[runs.by_the_cache]
        layers = runs.eager.layers
    sequence = tokens.through(runs.worst)[: runs.token + 1]
    arguments, room = ([sequence], [tokens.weights[runs.worst.request]]), len(sequence)
    if layers is None or room > engine.setup.limits.max_num_batched_tokens:
        return ""
    # vLLM's own layers are the better truth, as those of Transformers may split their work anew.
    with Taps.of_runner(engine.runner, room) as taps, uncompiled(engine.runner.get_model()):
        alone = truths.solo.hidden_states(*arguments)
    if error_of(alone, runs.token) > tolerance and truths.references:
        reference = truths.references[0]
        with Taps(reference.model_of(arguments[1][0]), taps.rows) as taps:
            reference.hidden_states(*arguments)
    errors = row_errors(layers[:, runs.row], taps.rows[:, runs.token]).tolist()
    least = max(_SHARE_OF_THE_TOLERANCE * tolerance, _SHARE_OF_THE_ERROR * min(error, 1))
    return next((n for n, each in zip(runs.names, errors, strict=True) if each > least), "")
