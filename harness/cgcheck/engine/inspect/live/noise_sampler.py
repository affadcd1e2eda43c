"""Measures how far a nudge moves each row of a live step."""

import dataclasses

import torch

from cgcheck.engine.inspect.live.noise import MOST_NOISE, Nudge
from cgcheck.engine.inspect.live.peers import Peers
from cgcheck.engine.inspect.live.step import RepeatedStep, Rows, errors_of
from cgcheck.engine.inspect.patches import new_tensors_hold


@dataclasses.dataclass
class NoiseSampler:
    step: RepeatedStep
    eager: Rows
    peers: Peers
    _clean: Rows | None = None

    def __call__(self, nudge: Nudge) -> torch.Tensor:
        step = self.step
        if nudge.inside and step.may_run_uncompiled:
            return self._on_zeroed_memory(nudge)
        moved = errors_of(step.run(step.call.direct, nudge._replace(inside=False)), self.eager)
        # A row that reads uninitialised memory moves as far as one on a near tie.
        doubted = moved > MOST_NOISE
        if step.may_run_uncompiled and self.peers.any(doubted.any())[0]:
            return self._on_zeroed_memory(nudge).where(doubted, moved)
        return moved

    def _on_zeroed_memory(self, nudge: Nudge) -> torch.Tensor:
        """Uncompiled. What torch.compile changes is no noise, so these runs have their own base."""
        with new_tensors_hold(0):
            self._clean = self._clean or self.step.run(self.step.call.uncompiled)
            return errors_of(self.step.run(self.step.call.uncompiled, nudge), self._clean)
