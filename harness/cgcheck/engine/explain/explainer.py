"""Answers the host's request to look into one step."""

import functools
from collections.abc import Callable, Iterator

import torch

from cgcheck.core.evidence import Explanation, StaleField
from cgcheck.engine.drive.driven_engine import DrivenEngine, Output
from cgcheck.engine.explain.dump import save_step
from cgcheck.engine.explain.first_layer import LayerRuns, first_wrong_layer, run_with_taps
from cgcheck.engine.explain.held_step import HeldStep, StepHolder
from cgcheck.engine.explain.stale import stale_fields
from cgcheck.engine.inspect.inspector import Inspector, StepFollower
from cgcheck.engine.models.truths import TrueRows, Truths
from cgcheck.process.messages import Explain
from cgcheck.scenarios.tokens import Tokens


class Explainer:
    def __init__(self, engine: DrivenEngine, inspector: Inspector, truths: Truths) -> None:
        self._engine, self._truths = engine, truths
        self._holder = StepHolder(engine.recorder, inspector, engine.channel)

    def explain(
        self, asked: Explain, tokens: Tokens, run: Callable[[StepFollower], Iterator[Output]]
    ) -> Explanation:
        """`run` goes through the scenario under graphs."""
        engine, truths = self._engine, self._truths
        best = truths.references[0] if truths.references else truths.solo
        length = engine.setup.limits.max_model_len
        truth = TrueRows(tokens, asked.scenario.steps, length, best.hidden_states)
        stale: list[StaleField] = []
        runs: list[LayerRuns] = []
        dump = asked.dump
        if dump and engine.channel.rank.count > 1:
            dump = dump.with_suffix(f".rank{engine.channel.rank.number}{dump.suffix}")

        @torch.inference_mode()
        def look_into(step: HeldStep) -> None:
            nonlocal dump
            engine.channel.enter("rerun", f"{asked.step.label}, in search of its cause", asked.step)
            runs.append(run_with_taps(step, engine.taps))
            if dump and not save_step(dump, step, runs[0]):
                dump = None
            if asked.stale_contents:
                stale.extend(stale_fields(step))

        hold = functools.partial(HeldStep, truth=truth, tolerance=asked.tolerance)
        self._holder.wait_for(asked.step, lambda *parts: look_into(hold(*parts)))
        for _ in run(self._holder):
            pass
        layer = first_wrong_layer(runs[0], tokens, engine, truths, asked.tolerance)
        return Explanation(tuple(stale), layer, str(dump or ""))
