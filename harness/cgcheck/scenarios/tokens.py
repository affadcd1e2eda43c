"""The tokens and weights of a scenario's requests. All engines of a setup get the same."""

import random
from typing import NamedTuple

from cgcheck.core.spec import Setup
from cgcheck.core.step import Query
from cgcheck.scenarios.adapters import NO_ADAPTER, assign_adapters
from cgcheck.scenarios.images import image_spans
from cgcheck.scenarios.kinds import inputs_of
from cgcheck.scenarios.pauses import reloads_before
from cgcheck.scenarios.scenario import Scenario

_OVERSHOT_STEPS = 4


class Weights(NamedTuple):
    """What a request is computed with."""

    adapter: int = NO_ADAPTER
    checkpoint: int = 0
    """Each reload swaps the model's two checkpoints, so that a copy which it misses shows."""
    pair: int = 0
    audio: int = 0


class Tokens:
    def __init__(
        self, scenario: Scenario, vocabulary: int, setup: Setup, lookahead: int = 1
    ) -> None:
        """Each request has tokens to draft beyond its last sample. No two begin alike by chance.

        With images, the last token of the vocabulary stands for them alone.
        """
        self.has_images = setup.images
        self._vocabulary = vocabulary = vocabulary - setup.images
        lengths: dict[int, int] = {}
        for step in scenario.steps:
            for query in step.queries:
                lengths[query.request] = max(query.end, lengths.get(query.request, 0))
        seeded = random.Random(scenario.seed)
        firsts = seeded.sample(range(vocabulary), vocabulary)
        self.of = {
            request: [firsts[request % vocabulary], *seeded.choices(range(vocabulary), k=length)]
            for request, length in lengths.items()
        }
        # vLLM's scheduler may overshoot a request's end by the drafts of each step in flight.
        beyond = 1 + setup.drafts * (1 + _OVERSHOT_STEPS * setup.vllm_scheduler)
        for row in self.of.values():
            row += seeded.choices(range(vocabulary), k=beyond)
        if setup.kind.pooling:  # A later token would change the rows of an encoder.
            self.of = {request: self.of[request][:length] for request, length in lengths.items()}
        for request, spans in (image_spans(scenario, setup.limits) if setup.images else {}).items():
            for span in spans:
                self.of[request][span.start : span.stop] = [vocabulary] * len(span)
        for share in scenario.shares:
            source = self.of[share.source]
            # What a drafter caches for a target's hidden state depends on the next tokens, too.
            alike = share.tokens + lookahead * bool(setup.drafter and not setup.has_draft_model)
            # The one after is its own, so that it finds no longer prefix in the cache.
            own = self._other(source[alike], share.request)
            self.of[share.request][: alike + 1] = [*source[:alike], own]
        adapters = assign_adapters(scenario, setup) if setup.adapters else {}
        inputs = inputs_of(scenario, setup)
        self.weights = {
            n: Weights(adapters.get(n, NO_ADAPTER), reloads % 2, inputs[n].pair, inputs[n].audio)
            for n, reloads in reloads_before(scenario.steps).items()
        }

    def through(self, query: Query) -> list[int]:
        """All that the request has seen by the end of the query, with the drafts to be rejected."""
        row = self.of[query.request]
        wrong = [self._other(token, 0) for token in row[query.kept : query.end]]
        return row[: query.kept] + wrong

    def _other(self, token: int, salt: int) -> int:
        return (token + 1 + salt % (self._vocabulary - 1)) % self._vocabulary
