"""One call of a drafter's `propose`, to be made again."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from cgcheck.engine import older_vllm

_HIDDEN_STATES, _SAMPLED = slice(3, 5), 5
"""Among the arguments. The second says how many tokens each request has sampled."""


class Proposal:
    def __init__(
        self, runner: Any, propose: Callable[..., Any], args: Any, kwargs: dict[str, Any]
    ) -> None:
        """Comes before the call itself."""
        call = inspect.signature(propose).bind(*args, **kwargs)
        self._runner, self._propose = runner, propose
        self._args, self._kwargs = list(call.args), call.kwargs
        self.batch, self.sampled = self._args[0], self._args[_SAMPLED]
        # They may lie in the graphs' pool, which later runs overwrite.
        kept = tree_map_only(torch.Tensor, torch.clone, self._args[_HIDDEN_STATES])
        self._args[_HIDDEN_STATES] = kept
        self.hidden_states = [each for each in tree_leaves(kept) if each is not None]
        # Its later passes overwrite those of the target, which its first one reads.
        changing = [runner.block_tables.slot_mappings, *_kept_by_request(runner)]
        self._start = [(tensor, tensor.clone()) for tensor in changing]

    def again(self) -> Any:
        for tensor, values in self._start:
            tensor.copy_(values)
        with older_vllm.drafting(self._runner):
            return self._propose(*self._args, **self._kwargs)


def _kept_by_request(runner: Any) -> Iterator[torch.Tensor]:
    """A drafter may carry state from step to step, as multi-module MTP does its last inputs.

    Its logits and its input rows are large, and each proposal writes them before it reads them.
    """
    for name, each in vars(runner.speculator).items():
        if not isinstance(each, torch.Tensor) or each.shape[:1] != (runner.max_num_reqs,):
            continue
        logits = each.ndim == 2 and each.shape[1] >= runner.vocab_size
        rewritten = logits or name in ("draft_logits", "hidden_states")
        if each.is_contiguous() and each.device.type == runner.device.type and not rewritten:
            yield each
