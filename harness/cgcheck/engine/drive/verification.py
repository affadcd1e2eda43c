"""Has adaptive verification admit the drafts of a scenario, whatever they cost."""

from typing import Any

import torch

from cgcheck.engine.hooks import table as hooks

_FLAT_COSTS = [(1, 1.0)]


class AdmittedDrafts:
    def __init__(self, runner: Any) -> None:
        self.by_request: dict[str, int] = {}
        """Of the next step. vLLM's own warm-up has none, and admits what it likes."""
        self._runner = runner
        runner.profile_adaptive_verification = self._take_over

    def _take_over(self) -> None:
        """vLLM would now time each graph, on a GPU that other engines share."""
        manager = self._runner.adaptive_verification
        manager.set_cost_curves(_FLAT_COSTS, _FLAT_COSTS)
        hooks.DRAFT_BUDGET.around(self._choose_budget, on=manager)

    def _choose_budget(self, original: Any, *args: Any) -> int:
        """vLLM's kernel still shares the budget out, by confidences that leave it no choice."""
        manager, tokens = self._runner.adaptive_verification, original(*args)
        if not self.by_request:
            return int(tokens)
        scheduled, others, chosen = manager._batch_budget
        budget = sum(self.by_request.values())
        manager._batch_budget = scheduled, others, budget
        confidences = torch.zeros(manager._confidence_probs.shape)
        for name, count in self.by_request.items():
            confidences[manager.req_states.req_id_to_index[name], :count] = 1
        manager._confidence_probs.copy_(confidences)
        return int(tokens - chosen + budget)
