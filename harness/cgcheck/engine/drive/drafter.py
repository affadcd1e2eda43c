"""Feeds a drafter the true tokens, and keeps the hidden states that it drafts from."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.worker.gpu.cudagraph_utils import has_compiled_submodule

from cgcheck.core.spec import DrafterShape
from cgcheck.core.step import Query, Role, Step
from cgcheck.engine import older_vllm
from cgcheck.engine.hooks import table as hooks
from cgcheck.engine.inspect.draft_sampling import DraftSampling, cached_logits
from cgcheck.engine.observe.patches import drafter_modules
from cgcheck.scenarios.tokens import Tokens


class DraftPass(NamedTuple):
    role: Role
    step: Step
    spans: list[Query]
    """The tokens whose hidden states were used."""
    rows: torch.Tensor


class Drafter:
    def __init__(self, runner: Any) -> None:
        """Must precede the capture, since the drafter's graphs include its sampling."""
        self._speculator = speculator = runner.speculator
        self._roles = tuple(dict.fromkeys(drafter_modules(speculator).values()))
        self._breakable = not runner.compilation_config.mode
        self._drafts, self._max_length = speculator.num_speculative_steps, speculator.max_model_len
        self._parallel = speculator.num_query_per_req if "parallel drafts" in self._roles else 0
        seats, device = speculator.max_num_reqs, speculator.device
        self._tokens = torch.zeros(self._drafts, seats, dtype=torch.int64, device=device)
        # Gemma 4's assistant reads its target's hidden states, and samples from ones of its own.
        own = getattr(speculator.draft_model_config.hf_text_config, "hidden_size", 0)
        shape = self._parallel or self._drafts, seats, max(speculator.hidden_size, own)
        self._rows = torch.zeros(shape, device=device)
        self._width = speculator.hidden_size
        self._batch: Sequence[Query] = ()
        self._slots: list[int] = []
        self._lookahead = older_vllm.lookahead(runner.vllm_config)
        self._asked, self._states = 0, runner.req_states
        samples = cached_logits(speculator) is not None
        self._sampling = DraftSampling(speculator, shape[0]) if samples else None
        if self._parallel:
            hooks.PARALLEL_DRAFTS.after(lambda rows, *_: self._keep_all(rows), on=speculator)
        else:
            hooks.SAMPLE_DRAFT.around(self._sample, on=speculator)

    @cached_property
    def shape(self) -> DrafterShape:
        extra = self._speculator.speculative_config.max_num_new_slots_for_drafting
        support = self._speculator.attn_cg_support.min_cg_support.name
        cut = self._breakable or has_compiled_submodule(self._speculator.model)
        return DrafterShape(self._roles, extra, self._parallel, support, cut, self._lookahead)

    @torch.inference_mode()
    def prepare(
        self, batch: Sequence[Query], tokens: Tokens, sampling: set[int], drafts: int
    ) -> None:
        """`batch` is in the runner's order, and empty in an idle step.

        vLLM ignores the drafts of a request that samples nothing, and those past the model's end.
        """
        self._batch, self._asked = batch, drafts
        self._slots = [
            slot
            for slot, query in enumerate(batch)
            if query.request in sampling and query.end + self._drafts < self._max_length
        ]
        if batch:
            ahead = [tokens.of[q.request][q.kept + 1 : q.kept + 1 + self._drafts] for q in batch]
            self._tokens[:, : len(batch)] = self._upload(ahead).T
        self.forget()

    @torch.inference_mode()
    def read_past_the_prompt(self, query: Query, prompt_length: int, tokens: Tokens) -> None:
        """vLLM's scheduler ends no chunk within the lookahead of its prompt's end. A scenario may.

        The drafter then gets the true tokens beyond the prompt, where vLLM would give it zeros.
        """
        if 0 < (known := prompt_length - query.end) < self._lookahead:
            beyond = tokens.of[query.request][prompt_length : query.end + self._lookahead]
            held = self._states.req_id_to_index[str(query.request)]
            self._states.next_prefill_tokens[known:, held] = self._upload(beyond)

    @torch.inference_mode()
    def forget(self) -> None:
        """A row that no pass writes is then NaN."""
        self._rows.fill_(torch.nan)

    def passes(self) -> Iterator[DraftPass]:
        """Those that were due after the latest step. A first pass keeps the cache up to date."""
        asked, decodes = self._asked, "later drafts" in self._roles
        if self._parallel and asked:
            yield self._pass(
                "parallel drafts", self._ahead(0, self._parallel), range(self._parallel)
            )
        elif not self._parallel:
            extra = self.shape.extra_tokens
            first = [
                replace(q, count=q.count + extra, decode=q.runs_as_decode) for q in self._batch
            ]
            yield self._pass("first draft", first, range(min(asked, 1) if decodes else asked))
        if decodes and asked > 1:
            yield self._pass("later drafts", self._ahead(1, 1), range(1, asked))

    def _ahead(self, offset: int, count: int) -> list[Query]:
        return [Query(q.request, q.kept + offset, count, decode=True) for q in self._batch]

    def _pass(self, role: Role, queries: list[Query], drafts: range) -> DraftPass:
        slots = self._slots if drafts else []
        spans = [
            Query(query.request, query.kept + drafts.start, len(drafts), decode=False)
            for query in map(self._batch.__getitem__, slots)
        ]
        passes, places = slice(drafts.start, drafts.stop), self._upload(slots)
        rows = self._rows[passes, places, : self._width]
        if self._sampling:
            held = [self._states.req_id_to_index[str(span.request)] for span in spans]
            rows = self._sampling.appended(rows, passes, places, self._upload(held))
        return DraftPass(role, Step(tuple(queries)), spans, rows.transpose(0, 1).flatten(0, 1))

    def _upload(self, values: list[Any]) -> Any:
        """Does not wait for the GPU, as steps may be in flight."""
        return async_tensor_h2d(values, self._rows.device, torch.int64)

    def _sample(
        self, original: Any, hidden_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> torch.Tensor:
        *inputs, draft_step = args[:5]
        (count, self._width), step = hidden_states.shape, draft_step.view(1)
        if self._sampling:
            self._sampling.keep_inputs(step, *inputs)
            original(hidden_states, *args, **kwargs)
        self._rows[:, :count, : self._width].index_copy_(0, step, hidden_states.float()[None])
        return self._tokens[:, :count].index_select(0, step)[0]

    def _keep_all(self, output: Any) -> None:
        hidden_states = output[0] if isinstance(output, tuple) else output
        by_request = hidden_states.unflatten(0, (-1, self._parallel))
        count, _, self._width = by_request.shape
        self._rows[:, :count, : self._width] = by_request.transpose(0, 1)
