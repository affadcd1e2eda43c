"""Schedules exactly the batches of a scenario, with blocks from vLLM's own cache manager."""

from typing import Any

import torch
from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput
from vllm.v1.request import RequestStatus

from cgcheck.core.errors import BrokenRun
from cgcheck.core.step import Query, Step
from cgcheck.engine import older_vllm
from cgcheck.engine.drive.driven_engine import DrivenEngine
from cgcheck.engine.drive.sampler import forced_samples, new_request
from cgcheck.scenarios.schedule import ScheduledStep
from cgcheck.scenarios.tokens import Tokens


class ExactScheduler:
    """Serves one pass through one scenario."""

    def __init__(self, engine: DrivenEngine, tokens: Tokens) -> None:
        self._engine = engine
        self._vllm = engine.core.scheduler
        self._cache = self._vllm.kv_cache_manager
        self._tokens = tokens
        self._requests: dict[int, Any] = {}
        self._finished: set[str] = set()
        self._waiting: set[str] = set()
        """The requests that were preempted and have not come back."""
        self.sampled: dict[str, list[int]] = {}
        """What each request of the step samples: nothing, in the middle of its prompt."""
        self.drafts = 0
        """How many the drafter is to propose after the step."""
        self._rejected: dict[str, int] = {}
        self._encoded: set[str] = set()

    def schedule(self, scheduled: ScheduledStep) -> Any:
        self._cache.new_step_starts()
        output = self.release_step()
        output.preempted_req_ids = set(map(self._free, scheduled.step.preempted))
        self._waiting |= output.preempted_req_ids
        self._waiting -= {str(query.request) for query in scheduled.step.queries}
        self.sampled, self._rejected = {}, {}
        unverified = self._unverified(scheduled.step)
        for query in scheduled.step.queries:
            prompt_length = scheduled.prompt_lengths.get(query.request)
            self._add(output, query, prompt_length, unverified.get(query.request, 0))
        # vLLM's scheduler lists running requests first, and the runner's sort keeps that order.
        for new in output.scheduled_new_reqs:
            output.num_scheduled_tokens[new.req_id] = output.num_scheduled_tokens.pop(new.req_id)
        output.total_num_scheduled_tokens = sum(output.num_scheduled_tokens.values())
        if not scheduled.step.queries:
            return output
        self._ask_for_drafts(output, scheduled)
        output.new_block_ids_to_zero = self._vllm._get_new_block_ids_to_zero()
        copies, held = self._cache.take_kv_cache_block_copies()
        output.kv_cache_block_copies = copies or None
        self._cache.block_pool.free_blocks(held)
        return output

    def blocks(self) -> dict[int, tuple[list[int], ...]]:
        """For each live request, its blocks in each cache group."""
        return {number: self._cache.get_block_ids(str(number)) for number in self._requests}

    def sample(self, hidden_states: torch.Tensor, batch: Any, grammar: Any) -> Any:
        rows = [self.sampled[name] for name in batch.req_ids]
        rejected = [self._rejected[name] for name in batch.req_ids]
        return forced_samples(rows, rejected, hidden_states.device)

    def finish(self, scheduled: ScheduledStep) -> None:
        for query in scheduled.step.queries:
            request = self._requests[query.request]
            request.num_computed_tokens = query.kept
            request.append_output_token_ids(self.sampled[request.request_id])
            if query.drafts:
                self._cache.cache_blocks(request, query.kept)
        self._finished.update(map(self._free, scheduled.leaving))

    def release_step(self) -> Any:
        """An empty step that tells the runner which requests have finished."""
        output = SchedulerOutput.make_empty()
        output.finished_req_ids, self._finished = self._finished, set()
        output.free_encoder_mm_hashes, self._encoded = sorted(self._encoded), set()
        return output

    def last_release_step(self) -> Any:
        """A request that never resumed is aborted, since the next pass uses its name again."""
        self._finished |= self._waiting
        return self.release_step()

    def _unverified(self, step: Step) -> dict[int, int]:
        """By request, the drafts that are scheduled and that adaptive verification then cuts."""
        if not (admitted := self._engine.admitted):
            return {}
        admitted.by_request = {str(query.request): query.drafts for query in step.queries}
        setup, cut = self._engine.setup, {}
        room = setup.limits.max_num_batched_tokens - step.tokens
        for query in (query for query in step.queries if query.decode):
            to_the_end = max(0, setup.limits.max_model_len - 1 - query.end)
            cut[query.request] = min(setup.drafts - query.drafts, to_the_end, room)
            room -= cut[query.request]
        return cut

    def _ask_for_drafts(self, output: Any, scheduled: ScheduledStep) -> None:
        """vLLM skips them if each request is within its prompt, or reaches its max_tokens.

        One that leaves after the last step counts as aborted, so that the case has drafts. The solo
        truth has all drafts after each request.
        """
        queries, solo = scheduled.step.queries, self._engine.purpose == "solo"
        ending = set() if solo or scheduled.id.is_last else set(scheduled.leaving)
        unused = (q.request in ending or not self.sampled[str(q.request)] for q in queries)
        output.skip_drafts = older_vllm.skips_drafts(self._vllm) and all(unused)
        lookup = self._vllm.dynamic_sd_lookup
        by_batch = int(lookup[len(queries)] if lookup else self._vllm.num_spec_tokens)
        output.num_spec_tokens_to_schedule = self._vllm.num_spec_tokens if solo else by_batch
        self.drafts = 0 if output.skip_drafts else output.num_spec_tokens_to_schedule

    def _free(self, number: int) -> str:
        self._cache.free(self._requests.pop(number))
        return str(number)

    def _add(self, output: Any, query: Query, prompt_length: int | None, unverified: int) -> None:
        name, tokens = str(query.request), self._tokens.of[query.request]
        earlier = request = self._requests.get(query.request)
        # A prompt that goes on after decodes is sent again, as vLLM does for streaming input.
        is_new = earlier is None or prompt_length not in (None, earlier.num_prompt_tokens)
        if is_new:
            request = new_request(
                self._engine, self._tokens, query.request, prompt_length, len(tokens)
            )
            request.num_computed_tokens = query.start if earlier else 0
            self._requests[query.request] = request
        assert request is not None
        blocks = self._allocate(request, query, query.count + unverified)
        request.status = RequestStatus.RUNNING
        request.num_computed_tokens = query.start
        if is_new:
            block_ids = self._cache.get_block_ids(name)
            data = NewRequestData.from_request(request, block_ids, list(request.all_token_ids))
            data.mm_features = request.mm_features  # M-RoPE needs those of a cached prefix too.
            output.scheduled_new_reqs.append(data)
        else:
            running = output.scheduled_cached_reqs
            running.req_ids.append(name)
            running.new_block_ids.append(blocks.get_block_ids(allow_none=True))
            running.num_computed_tokens.append(query.start)
            running.num_output_tokens.append(request.num_output_tokens)
        output.num_scheduled_tokens[name] = query.count + unverified
        starts = enumerate(image.mm_position.offset for image in request.mm_features)
        if images := [number for number, start in starts if query.start <= start < query.end]:
            output.scheduled_encoder_inputs[name] = images
            self._encoded.update(request.mm_features[number].identifier for number in images)
        if query.placeholders:
            output.scheduled_spec_decode_tokens[name] = [-1] * query.drafts
        elif query.drafts or unverified:
            drafts = self._tokens.through(query)[query.start + 1 :] + [0] * unverified
            output.scheduled_spec_decode_tokens[name] = drafts
            self._plant_drafts(name, drafts)
        samples = query.end >= request.num_tokens and not self._engine.pool
        self.sampled[name] = tokens[query.end - query.drafts : query.kept + 1] if samples else []
        self._rejected[name] = query.rejected

    def _allocate(self, request: Any, query: Query, count: int) -> Any:
        """What a new request has not computed by itself comes from the prefix cache."""
        shared, cached = query.start - request.num_computed_tokens, None
        if shared:
            cached, found, *_ = older_vllm.cached_prefix(self._cache, request, shared)
            if found != shared:
                raise BrokenRun(f"vLLM's prefix cache has {found} of the {shared} shared tokens")
        more, ahead = {}, self._vllm.num_lookahead_tokens
        if self._engine.setup.kind.has_audio and not query.start:
            more["num_encoder_tokens"] = request.mm_features[0].mm_position.length
        blocks = self._cache.allocate_slots(request, count, shared, cached, ahead, **more)
        if blocks is None:
            raise BrokenRun("the cache has no free block for this scenario")
        return blocks

    @torch.inference_mode()
    def _plant_drafts(self, name: str, drafts: list[int]) -> None:
        """The runner reads them where its drafter left its own."""
        states = self._engine.runner.req_states
        row = states.draft_tokens[states.req_id_to_index[name]]
        row[: len(drafts)].copy_(torch.tensor(drafts), non_blocking=True)
