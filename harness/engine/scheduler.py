"""Schedules exactly the batches of a scenario, with blocks from vLLM's own cache manager."""

import random
from typing import Any

import torch
from vllm.sampling_params import SamplingParams
from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.worker.gpu.sample.output import SamplerOutput

from harness.errors import BrokenRun
from harness.scenario import Query
from harness.schedule import Turn


class ExactScheduler:
    """Serves one pass through one scenario."""

    def __init__(self, vllm_scheduler: Any, tokens: dict[int, list[int]], seed: int) -> None:
        self._vllm = vllm_scheduler
        self._cache = vllm_scheduler.kv_cache_manager
        self._tokens = tokens
        self._requests: dict[int, Any] = {}
        self._finished: set[str] = set()
        self._sampled: dict[str, list[int]] = {}
        self._scatter_blocks(seed)

    def schedule(self, turn: Turn) -> Any:
        self._cache.new_step_starts()
        output = self.farewell()
        self._sampled = {}
        for query in turn.step.queries:
            self._add(output, query, turn.prompt_lengths.get(query.request))
        output.total_num_scheduled_tokens = turn.step.tokens
        output.new_block_ids_to_zero = self._vllm._get_new_block_ids_to_zero()
        return output

    def sample(self, hidden_states: torch.Tensor, batch: Any, grammar: Any) -> Any:
        """Takes the place of the runner's sampler, so that every mode sees the same tokens."""
        rows = [self._sampled[request_id] for request_id in batch.req_ids]
        device = hidden_states.device
        tokens = torch.tensor([row or [0] for row in rows], device=device)
        sampled = torch.tensor([len(row) for row in rows], dtype=torch.int32, device=device)
        rejected = torch.zeros_like(sampled)
        return SamplerOutput(tokens, None, None, sampled, rejected), sampled, rejected

    def finish(self, turn: Turn) -> None:
        for query in turn.step.queries:
            request = self._requests[query.request]
            request.num_computed_tokens = query.end
            request.append_output_token_ids(self._sampled[request.request_id])
        for number in turn.leaving:
            request = self._requests.pop(number)
            self._cache.free(request)
            self._finished.add(request.request_id)

    def farewell(self) -> Any:
        """An empty step that tells the runner which requests have finished."""
        output = SchedulerOutput.make_empty()
        output.finished_req_ids, self._finished = self._finished, set()
        return output

    def _add(self, output: Any, query: Query, prompt_length: int | None) -> None:
        request = self._requests.get(query.request)
        tokens = self._tokens[query.request]
        # A prompt that goes on after decodes is sent again, as vLLM does for streaming input.
        is_new = request is None or prompt_length not in (None, request.num_prompt_tokens)
        if is_new:
            parameters = SamplingParams(temperature=0, max_tokens=len(tokens), detokenize=False)
            request = Request(str(query.request), tokens[:prompt_length], parameters, None)
            request.num_computed_tokens = query.start
            self._requests[query.request] = request
        assert request is not None
        blocks = self._cache.allocate_slots(request, query.count)
        if blocks is None:
            raise BrokenRun("the cache has no free block for this scenario")
        request.status = RequestStatus.RUNNING
        if is_new:
            block_ids = self._cache.get_block_ids(request.request_id)
            data = NewRequestData.from_request(request, block_ids, list(request.all_token_ids))
            output.scheduled_new_reqs.append(data)
        else:
            running = output.scheduled_cached_reqs
            running.req_ids.append(request.request_id)
            running.new_block_ids.append(blocks.get_block_ids(allow_none=True))
            running.num_computed_tokens.append(query.start)
            running.num_output_tokens.append(request.num_output_tokens)
        output.num_scheduled_tokens[request.request_id] = query.count
        samples = query.end >= request.num_tokens
        self._sampled[request.request_id] = [tokens[query.end]] if samples else []

    def _scatter_blocks(self, seed: int) -> None:
        """The order depends on the seed alone, not on the scenarios that came before."""
        queue = self._cache.block_pool.free_block_queue
        blocks = sorted(queue.popleft_n(queue.num_free_blocks), key=lambda block: block.block_id)
        random.Random(seed).shuffle(blocks)
        queue.append_n(blocks)
