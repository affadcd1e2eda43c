"""Sends requests in step with the server, and sends samples of them again alone."""

import asyncio
import functools
import itertools
import math
import time
from collections.abc import Mapping, Sequence
from http import HTTPStatus
from pathlib import Path
from random import Random
from typing import Any

from cgcheck.core.live import LiveFacts
from cgcheck.diagnose.real.client import Client, Refused, Route
from cgcheck.diagnose.real.requests import Request, Requests
from cgcheck.session.live.progress import read_pulse

MOST_SAMPLES = 8
_SECONDS_BETWEEN_LOOKS = 0.005
_STEPS_TO_SETTLE, _STEPS_AT_A_WIDTH, _SECONDS_TO_SETTLE = 16, 2, 10
_LONGEST_ANSWER, _MOST_STEPS_LATE = 2048, 12


class Sender:
    def __init__(self, client: Client, workers: Mapping[Path, LiveFacts], rng: Random) -> None:
        """`workers` has their folders. It keeps pace with the first one's steps."""
        first, facts = next(iter(workers.items()))
        self._client, self._samples = client, itertools.count()
        self.pulse = functools.partial(read_pulse, first)
        self.rng, self.requests = rng, Requests(facts.serving, rng)
        ranks = sorted({each.serving.data_rank for each in workers.values()})
        self.ranks: Sequence[int | None] = ranks if len(ranks) > 1 else [None]
        self.room = facts.limits.max_model_len - 1 - facts.drafts
        """The most tokens that a request may have."""
        self.models: list[str] = []
        self.unchecked = {name: f"{name} requests" for name in self.requests.unsent}
        """The kinds of request that the model takes, and that were not made or were refused."""

    async def sampled(
        self,
        requests: list[tuple[Request, bool]],
        only: Route | None = None,
        most_steps_late: int = _MOST_STEPS_LATE,
    ) -> None:
        """Sends all, and then some of the flagged ones again, each alone."""
        flagged = [number for number, (_, may) in enumerate(requests) if may]
        picked = self.rng.sample(flagged, min(len(flagged), MOST_SAMPLES))
        numbers = {place: next(self._samples) for place in picked}
        models = self.rng.choice([self.models, self.models[:1]])
        routes = [
            only or Route(self.rng.choice(models), self.rng.choice(self.ranks)) for _ in requests
        ]
        first, running = self.pulse().number, list[asyncio.Task[Any]]()
        delays = sorted(self.some(1 + most_steps_late) - 1 for _ in requests)
        async with asyncio.TaskGroup() as tasks:
            for place, ((request, _), delay) in enumerate(zip(requests, delays, strict=True)):
                while self.pulse().number < first + delay and not all(t.done() for t in running):
                    await asyncio.sleep(_SECONDS_BETWEEN_LOOKS)
                name = f"cgcheck-batched-{numbers[place]}-" if place in numbers else ""
                running.append(tasks.create_task(self._send(request, routes[place], name)))
        for place, number in numbers.items():
            if (answer := running[place].result()) is not None:
                alone = requests[place][0].alone(answer, salt=f"alone{number}")
                await self._client.send(alone, routes[place], f"cgcheck-alone-{number}-")

    async def send_all(self, prompts: list[list[int]], tokens: int, route: Route) -> None:
        requests = self.requests.together(prompts, tokens)
        await asyncio.gather(*(self._client.send(request, route) for request in requests))

    async def keep_decoding(self, count: int, route: Route) -> None:
        while True:
            prompts = [
                self.requests.prompt(self.some(min(16, self.room // 4))) for _ in range(count)
            ]
            tokens = min(self.room - max(map(len, prompts)), _LONGEST_ANSWER)
            await self.send_all(prompts, tokens, route)

    async def settle(self, width: int) -> None:
        """Waits for a few decodes of that width. A full cache, stages or other nodes allow none."""
        last, widest, steady, waited = self.pulse(), 0, 0, 0
        stepped = time.monotonic()
        while steady < _STEPS_AT_A_WIDTH and waited < _STEPS_TO_SETTLE:
            await asyncio.sleep(_SECONDS_BETWEEN_LOOKS)
            if time.monotonic() - stepped > _SECONDS_TO_SETTLE:
                return
            if (now := self.pulse()).number != last.number:
                stepped = time.monotonic()
                steps, last = now.number - last.number, now
                steady += steps if (now.requests, now.prompts) == (width, 0) else 0
                waited = 0 if widest < now.requests < width else waited + steps
                widest = max(widest, now.requests)

    def some(self, most: int) -> int:
        """From 1 to `most`, with each order of magnitude as likely as another."""
        return min(most, int(math.exp(self.rng.uniform(0, math.log(most + 1))))) or 1

    async def _send(self, request: Request, route: Route, name: str) -> Any:
        """An image or a text can come to more tokens than the server takes."""
        try:
            return await self._client.send(request, route, name)
        except Refused as refusal:
            if refusal.status != HTTPStatus.BAD_REQUEST or request.is_tokens:
                raise
            self.unchecked.setdefault(request.path, f"some requests ({refusal})")
            return None
