"""What the steps that really ran have covered."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from cgcheck.core.evidence import StepEvidence
from cgcheck.core.step import Query
from cgcheck.explore.pairs import Pair, pairs_of
from cgcheck.explore.trials import Trial
from cgcheck.scenarios.drawing.numbers import windows


class Coverage:
    def __init__(self) -> None:
        self.scenarios: Counter[str] = Counter()
        self.engines: defaultdict[str, set[str]] = defaultdict(set)
        self.modes: defaultdict[str, Counter[str]] = defaultdict(Counter)
        """By backend, the steps that ran in each mode."""
        self.edges: Counter[str] = Counter()
        self.hazards: Counter[str] = Counter()
        self.known = 0
        self.pairs: set[Pair] = set()
        self.refusals: set[str] = set()

    @property
    def steps(self) -> int:
        return sum(modes.total() for modes in self.modes.values())

    def add(self, trial: Trial) -> None:
        """Context prefills and a drafter's passes are checked too, and not counted."""
        backend, failure = trial.case.backend, trial.evidence.failure
        if failure and failure.kind == "refusal":
            self.refusals.add(f"{trial.variant.base.id}: {failure.cause}")
        if not trial.evidence.facts:
            return
        steps = [s for s in trial.evidence.steps if s.id.is_scenario_step]
        self.scenarios[backend] += 1
        self.pairs |= pairs_of(trial.variant.spec)
        self.engines[backend].add(trial.variant.spec.id)
        self.modes[backend].update(step.dispatched for step in steps)
        for edges in (*(_within(trial, step) for step in steps), *_between_steps(trial, steps)):
            self.edges.update({name: int(bool(met)) for name, met in edges.items()})
        hazards = (finding for finding in trial.case.findings if finding.hazard)
        self.hazards.update(
            {f"{backend} {f.kind}" + (f.field and f" ({f.field})") for f in hazards}
        )
        self.known += trial.known


def _within(trial: Trial, seen: StepEvidence) -> dict[str, object]:
    assert trial.evidence.facts is not None
    step, spec, blocks = seen.step, trial.variant.spec, trial.evidence.facts.block_sizes
    queries, limits = step.queries, spec.setup.limits
    sizes = () if spec.graphs == "NONE" else limits.capture_sizes
    return {
        "decodes alone": queries and all(query.decode for query in queries),
        "decodes beside prompts": len({query.decode for query in queries}) > 1,
        "prompt chunks on a context": any(query.start and not query.decode for query in queries),
        "drafts": any(query.drafts for query in queries),
        "rejected drafts": any(query.rejected for query in queries),
        "placeholder drafts": any(query.placeholders for query in queries),
        "a sleep or a reload": step.pauses,
        "idle": not queries,
        "an idle rank beside a busy one": len({bool(b.queries) for b in seen.batches}) > 1,
        "preemption": step.preempted,
        "padding": queries and seen.padded,
        "a captured size exactly": step.tokens in sizes,
        "one token above a captured size": step.tokens - 1 in sizes,
        "above the largest graph": sizes and step.tokens > max(sizes),
        "max_num_seqs requests": len(queries) == limits.max_num_seqs,
        "max_num_batched_tokens tokens": step.tokens == limits.max_num_batched_tokens,
        "a block filled or begun": any(_at_a_block(q, size) for q in queries for size in blocks),
        "the window reached or passed": any(
            query.start <= window <= query.end
            for query in queries
            for window in windows(spec.setup)
        ),
        "the full length": any(query.end >= limits.max_model_len - 1 for query in queries),
    }


def _at_a_block(query: Query, size: int) -> bool:
    return query.end >= size and query.end % size <= 1


def _between_steps(trial: Trial, steps: list[StepEvidence]) -> Iterator[dict[str, object]]:
    batches = [seen.step for seen in steps if seen.step.queries]
    last = {query.request: number for number, step in enumerate(batches) for query in step.queries}
    sharers = {share.request for share in trial.scenario.shares}
    earlier: set[int] = set()
    freed = False
    for number, step in enumerate(batches):
        acting = {query.request for query in step.queries}
        freed = freed or bool(step.preempted)
        yield {
            "a request that sits out": any(last[request] > number for request in earlier - acting),
            "an arrival after blocks were freed": freed and any(not q.start for q in step.queries),
            "a shared prefix": acting & sharers,
        }
        earlier |= acting
        freed = freed or any(last[request] == number for request in acting)
