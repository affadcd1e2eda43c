"""Has a live drafter propose again without its graphs.

Its graphs show nothing but their draft tokens, and rounding may flip those. So the eager drafter is
made to take the same tokens, and is asked how far each one lies below its own choice. Where a
drafter's head picks by itself, a token that differs must be one that rounding can flip.
"""

import contextlib
import inspect
from typing import Any

import torch

from cgcheck.core.evidence import NOT_FINITE
from cgcheck.engine.hooks import table as hooks
from cgcheck.engine.inspect.live.noise import Nudge
from cgcheck.engine.inspect.live.step import Start
from cgcheck.engine.inspect.proposal import Proposal
from cgcheck.engine.observe.patches import drafter_modules


class RepeatedDrafts:
    def __init__(
        self, runner: Any, proposal: Proposal, start: Start, drafts: torch.Tensor, wanted: Any
    ) -> None:
        """`drafts` is [request, draft], and `wanted` flags the requests whose drafts vLLM uses."""
        self._speculator, self._proposal, self._start = runner.speculator, proposal, start
        self._drafts, self._wanted = drafts.clone(), wanted
        self.rounding = torch.zeros(drafts.numel())
        """What one rounding step of its logits adds to each gap."""
        self.was_sampled = False
        """If not, the drafter's own head has picked the tokens, as DSpark's does."""
        self.eager = self._drafts
        """The drafts of the latest `gaps`."""

    def gaps(self, nudge: Nudge | None = None) -> torch.Tensor:
        """For each draft, in standard deviations of its logits. NaN if it cannot be judged."""
        speculator, drafts = self._speculator, self._drafts
        found = torch.full((2, *drafts.shape), torch.nan, device=drafts.device)

        def sample(original: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
            call = inspect.signature(original).bind(*args, **kwargs)
            call.apply_defaults()
            return self._take_the_same(call.arguments, found)

        with hooks.SAMPLE_DRAFT.around(sample, on=speculator):
            self.eager = self._eagerly(nudge)
        found = found.where(self._wanted[:, None], torch.nan).flatten(1).cpu()
        self.rounding = found[1]
        return found[0]

    def other_tokens(self) -> torch.Tensor:
        """For each draft, 1 if it is its request's first that differs from `eager`, and else 0.

        NaN if it cannot be judged.
        """
        differs = self.eager != self._drafts
        first = differs & (differs.cumsum(1) == 1)
        judged = self._wanted[:, None] & (self._drafts >= 0)
        return first.float().where(judged, torch.nan).flatten().cpu()

    def tipped_over(self, nudge: Nudge) -> torch.Tensor:
        """For each draft, 1 if the nudge changes that draft of `eager` or an earlier one."""
        return ((self._eagerly(nudge) != self.eager).cumsum(1) > 0).float().flatten().cpu()

    def finish(self, drafts: torch.Tensor) -> None:
        """Leaves the drafter's cache and buffers as its graphs had."""
        self._start.restore()
        self._proposal.again()
        drafts.copy_(self._drafts)

    def _eagerly(self, nudge: Nudge | None) -> torch.Tensor:
        def without_graphs(dispatch: Any, *args: Any, **kwargs: Any) -> Any:
            return dispatch(*args, **kwargs | {"need_eager": True})

        speculator = self._speculator
        self._start.restore()
        with contextlib.ExitStack() as undo:
            for module in drafter_modules(speculator):
                undo.enter_context(hooks.DISPATCH.around(without_graphs, on=module))
            if nudge:
                tokens = torch.cat([speculator.input_buffers.input_ids, self._drafts.flatten()])
                inputs = speculator.model, tokens, self._proposal.hidden_states
                undo.enter_context(nudge._replace(inside=False).applied(*inputs))
            drafts: torch.Tensor = self._proposal.again()
        return drafts.clone()

    def _take_the_same(self, given: dict[str, Any], found: torch.Tensor) -> torch.Tensor:
        rows, self.was_sampled = given["hidden_states"], True
        numbers = torch.arange(len(rows), device=rows.device) // given.get("num_steps", 1)
        place = numbers.clamp(max=len(self._drafts) - 1), given["draft_step"].expand(len(rows))
        tokens = self._drafts[place]
        logits = self._speculator.compute_draft_logits(rows, given.get("spec_step_idx", 0)).float()
        best, own = logits.amax(-1), logits.gather(1, tokens.clamp(min=0)[:, None].long())[:, 0]
        # A drafter with a smaller vocabulary gives all other tokens minus infinity.
        known = logits.where(logits.isfinite(), torch.nan)
        spread = (known - known.nanmean(-1, keepdim=True)).square().nanmean(-1).sqrt()
        gaps = ((best - own) / spread).nan_to_num(NOT_FINITE, NOT_FINITE)
        step = best.abs() * torch.finfo(self._speculator.dtype).eps / spread
        judged = tokens >= 0
        if given["draft_logits"] is not None:  # It samples, and need not take the best token.
            judged &= given["temperature"][given["idx_mapping"][: len(rows)].long()] == 0
        values = torch.stack([gaps, step.nan_to_num(0)]).where(judged, torch.nan)
        real = len(self._drafts) * given.get("num_steps", 1)
        found[:, place[0][:real], place[1][:real]] = values[:, :real]
        return tokens.clamp(min=0)
