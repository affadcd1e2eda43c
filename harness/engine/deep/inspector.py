"""Follows a scenario's steps, and sends what the deep checks need to know about each."""

from typing import Any

import torch

from harness.engine import patches
from harness.engine.deep.audit import Audit
from harness.engine.deep.claims import Blocks, Claims
from harness.engine.deep.layers import cache_layers
from harness.engine.deep.poison import poison_padding
from harness.engine.deep.reruns import rerun
from harness.engine.deep.trials import Trials
from harness.engine.messages import Inspected
from harness.engine.stage import Stage
from harness.errors import BrokenRun
from harness.evidence import Inspection
from harness.schedule import Turn


class Inspector:
    _turn: Turn
    _claims: Claims
    _seen: Inspection

    def __init__(self, stage: Stage) -> None:
        if stage.runner.uses_inputs_embeds:
            raise BrokenRun("the deep checks cannot rerun a model that takes embeddings as input")
        self._stage = stage
        self._layers = cache_layers(stage.runner, stage.recorder.caches)
        self._audit = Audit(self._layers)
        self._before = torch.empty_like(self._layers[0].memory)
        self._seeded = torch.Generator(self._before.device)
        self._awaits_forward = False
        patches.before_forward(stage.runner, self._before_forward)

    @torch.inference_mode()
    def begin(self, seed: int) -> None:
        self._seeded.manual_seed(seed)
        self._audit.settle()

    @torch.inference_mode()
    def before_step(self, turn: Turn, scheduled: Any, blocks: Blocks) -> None:
        drafts = self._stage.core.scheduler.num_spec_tokens
        self._turn, self._seen = turn, Inspection()
        self._claims = Claims(turn.step.queries, scheduled, blocks, drafts)
        self._awaits_forward = bool(turn.step.queries)

    def _before_forward(self, batch: Any) -> None:
        if not self._awaits_forward:
            return
        self._awaits_forward = False
        self._audit.mark(self._claims, self._seeded)
        # A padding row that kept its old token would write what its old slot holds anyway.
        poison_padding(self._stage.runner, batch, self._seeded)
        if not self._turn.is_context:
            self._before.copy_(self._layers[0].memory)

    @torch.inference_mode()
    def after_forward(self) -> None:
        """Leaves the cache and the hidden states as it finds them."""
        stage, turn, seen = self._stage, self._turn, self._seen
        if self._awaits_forward:
            raise BrokenRun("this vLLM ran a step without prepare_inputs, which cgcheck relies on")
        if turn.is_context:
            return
        self._audit.look(self._claims, seen)
        self._report()  # It may explain a crash of the reruns.
        during = f"{turn.label}: {turn.step.text[:100]}"
        stage.enter(f"{during}, run again by the deep checks")
        trials = Trials(stage, self._layers, self._claims, self._before, self._seeded)
        with patches.beyond_the_recompile_limit(stage.recorder):
            rerun(stage, trials, turn.step.queries, seen)
        trials.reset()
        self._audit.restore()
        stage.enter(during)

    @torch.inference_mode()
    def after_step(self) -> None:
        """The drafter and the runner write after the forward, too."""
        looked = self._turn.step.queries and not self._turn.is_context
        if self._stage.drafter or not (looked and self._audit.is_settled()):
            self._audit.look(self._claims, self._seen)
        self._report()

    def _report(self) -> None:
        self._stage.channel.send(Inspected(self._turn.label, self._seen))
