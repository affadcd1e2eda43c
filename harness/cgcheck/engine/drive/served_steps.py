"""Lets vLLM's own scheduler pick the batches, with steps in flight as on a server."""

import contextlib
import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from msgspec.structs import replace
from vllm.utils.torch_utils import async_tensor_h2d

from cgcheck.core.errors import BrokenRun
from cgcheck.core.evidence import StepEvidence
from cgcheck.core.step import Query, Step, StepId
from cgcheck.engine.drive.connector import Connector
from cgcheck.engine.drive.driven_engine import DrivenEngine, Output
from cgcheck.engine.drive.sampler import forced_samples, new_request
from cgcheck.engine.drive.served_audit import ServedAudit
from cgcheck.engine.hooks import table as hooks
from cgcheck.engine.inspect.inspector import Inspector
from cgcheck.scenarios.placement import placement
from cgcheck.scenarios.scenario import Scenario
from cgcheck.scenarios.tokens import Tokens

_LEAST_OUTPUT = 2
"""A request then ends in a decode, and so does the scenario."""
_MOST_EMPTY_TURNS = 100
_Pass = tuple[StepEvidence, Sequence[Query], torch.Tensor]
_Arrivals = dict[int, list[tuple[int, int, int]]]
"""By step, the requests that first appear in it, with the sizes of their prompt and output."""


class ServedSteps:
    """The passes through one scenario."""

    def __init__(self, engine: DrivenEngine, scenario: Scenario, tokens: Tokens) -> None:
        self._engine, self._scenario, self._tokens = engine, scenario, tokens
        self._by_turn: dict[int, StepEvidence] = {}

    def fill_the_connector(self, connector: Connector) -> None:
        """Leaves it with only the prompts of every other request. These steps are not judged."""
        connector.empty()
        arrivals = itertools.chain.from_iterable(self._arrivals().values())
        self._play({0: [(request, prompt, 1) for request, prompt, _ in list(arrivals)[::2]]}, None)

    def run(self) -> Iterator[Output]:
        """Only the end says how many steps there were, so the evidence waits until then."""
        follower = self._play(self._arrivals(), None)
        self._by_turn = follower.by_turn
        for evidence, spans, rows in follower.passes:
            evidence.id = replace(evidence.id, count=follower.steps)
            self._engine.send_evidence(evidence)
            if spans:
                yield Output(evidence.id, spans, rows)
        self._engine.downloads.finish()

    def audit(self, inspector: Inspector) -> None:
        """Follows `run`."""
        audit = ServedAudit(self._engine, inspector, self._by_turn)
        with audit.following(self._scenario.seed):
            self._play(self._arrivals(), audit)

    def _arrivals(self) -> _Arrivals:
        engine = self._engine
        homes = placement(self._scenario, engine.setup.ranks.data)
        own = {request for request, rank in homes.items() if rank == engine.data_rank}
        return _arrivals(self._scenario, own, engine.setup.limits.max_model_len)

    def _play(self, arrivals: _Arrivals, audit: ServedAudit | None) -> "_Follower":
        engine, scenario = self._engine, self._scenario
        core, follower = engine.core, _Follower(engine, self._tokens)
        if engine.setup.images:  # The solo truth frees embeddings that the scheduler counts on.
            core.reset_encoder_cache()
        connector = engine.connector.serving() if engine.connector else contextlib.nullcontext()
        with follower.following(), connector:
            for turn in itertools.count():
                work = arrivals or core.scheduler.has_requests() or core.batch_queue
                if not engine.channel.on_any_rank("requests", work):
                    break
                if turn > follower.steps + 2 * len(scenario.steps) + _MOST_EMPTY_TURNS:
                    raise BrokenRun("vLLM's scheduler keeps requests that it does not run")
                for request, prompt, output in arrivals.pop(turn, ()):
                    core.add_request(new_request(engine, self._tokens, request, prompt, output))
                if audit:
                    audit.begin_turn(turn)
                passes = follower.take_turn()
                if audit:
                    audit.end_turn([span for _, spans, _ in passes[1:] for span in spans])
                elif passes:
                    follower.by_turn[turn] = passes[0][0]
        torch.accelerator.synchronize()
        return follower


class _Follower:
    """Samples and drafts the true tokens in each step, and never waits for the GPU."""

    def __init__(self, engine: DrivenEngine, tokens: Tokens) -> None:
        self._engine, self._tokens, self._states = engine, tokens, engine.runner.req_states
        self.passes: list[_Pass] = []
        self.by_turn: dict[int, StepEvidence] = {}
        self.steps = self._drafts = 0
        self._lengths: dict[int, int] = {}
        self._latest: StepEvidence

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        runner = self._engine.runner
        hooks.SAMPLE.replace(self._sample, on=runner)
        with (
            hooks.SAMPLE_TOKENS.after(lambda *_: self._drafted(), on=runner),
            self._engine.recorder.following(self._launched, int),
        ):
            yield

    def take_turn(self) -> list[_Pass]:
        """Gives the passes of the step that it has launched, if any, with the target's first."""
        engine, core, steps, earlier = self._engine, self._engine.core, self.steps, len(self.passes)
        engine.enter(StepId(steps + 1))
        if core.scheduler.has_requests() or core.batch_queue:
            engine.stall()
            core.post_step(core.step_fn()[1])
        if engine.setup.ranks.data > 1:
            self._keep_up(launched=self.steps > steps)
        return self.passes[earlier:]

    def _keep_up(self, launched: bool) -> None:
        """A data-parallel rank that had no batch makes a dummy run, as on a server."""
        engine = self._engine
        if not launched:
            engine.run_idle_step(self._tokens)
        if engine.channel.on_any_rank("a batch", launched) and not launched:
            self.steps += 1
            self._latest = engine.recorder.evidence(StepId(self.steps), Step(()))
            self.passes.append((self._latest, (), torch.empty(0)))
            self._drafted()

    def _launched(self, evidence: StepEvidence) -> None:
        evidence.step = Step(tuple(map(self._decided, evidence.step.queries)))
        self._lengths |= {query.request: query.kept for query in evidence.step.queries}
        self._latest, self.steps = evidence, self.steps + 1
        evidence.id = StepId(self.steps)
        requests = self._engine.core.scheduler.requests
        evidence.approximated = tuple(
            query.request
            for query in evidence.step.queries
            if getattr(requests[str(query.request)], "replay_start", 0)
        )
        if connector := self._engine.connector:
            batch = (query.request for query in evidence.step.queries)
            evidence.loaded = tuple(filter(connector.loaded.__contains__, batch))
        if self._engine.drafter:
            self._drafts = self._engine.runner.execute_model_state.num_spec_tokens_to_schedule

    def _decided(self, query: Query) -> Query:
        """With steps in flight, the host's lengths still count drafts that have been rejected."""
        if query.decode:
            rejected = (query.request + self.steps) % query.count
            return replace(query, start=self._lengths[query.request], rejected=rejected)
        if (padding := query.end - self._prompt_length(query)) > 0:
            return replace(query, decode=True, rejected=padding, placeholders=True)
        return query

    def _prompt_length(self, query: Query) -> int:
        return int(self._states.prefill_len.np[self._states.req_id_to_index[str(query.request)]])

    def _sample(self, hidden_states: torch.Tensor, batch: Any, grammar: Any) -> Any:
        queries, tokens = self._latest.step.queries, self._tokens
        spans, rows = self._engine.judged_rows(hidden_states, queries, queries)
        # Even the drafts that are rejected are true, so their rows have a truth.
        self.passes.append((self._latest, [replace(span, rejected=0) for span in spans], rows))
        sampling = {query.request for query in queries if query.end >= self._prompt_length(query)}
        if self._engine.drafter:
            self._engine.drafter.prepare(queries, tokens, sampling, self._drafts)
        samples = [
            tokens.of[q.request][q.end - q.drafts : q.kept + 1] if q.request in sampling else []
            for q in queries
        ]
        return forced_samples(samples, [query.rejected for query in queries], hidden_states.device)

    @torch.inference_mode()
    def _drafted(self) -> None:
        engine, queries = self._engine, self._latest.step.queries
        for role, step, spans, rows in engine.drafter.passes() if engine.drafter else ():
            evidence = engine.recorder.evidence(replace(self._latest.id, role=role), step)
            evidence.approximated = self._latest.approximated
            self.passes.append((evidence, spans, rows))
        if queries and (count := engine.setup.drafts):
            drafts = [self._tokens.of[q.request][q.kept + 1 :][:count] for q in queries]
            slots = [self._states.req_id_to_index[str(query.request)] for query in queries]
            upload = functools.partial(
                async_tensor_h2d, device=engine.runner.device, dtype=torch.int64
            )
            self._states.draft_tokens[upload(slots)] = upload(drafts)


def _arrivals(scenario: Scenario, own: set[int], max_length: int) -> _Arrivals:
    first: dict[int, int] = {}
    prompts: dict[int, int] = {}
    lengths: dict[int, int] = {}
    for number, step in enumerate(scenario.steps):
        for query in (query for query in step.queries if query.request in own):
            first.setdefault(query.request, number)
            lengths[query.request] = query.end
            if query.decode:
                prompts.setdefault(query.request, query.start + query.placeholders)
    arrivals = defaultdict(list)
    for request, length in lengths.items():
        prompt = min(prompts.get(request, length), max_length - _LEAST_OUTPUT)
        arrivals[first[request]].append((request, prompt, max(length - prompt + 1, _LEAST_OUTPUT)))
    return dict(arrivals)
