"""Traffic that reaches each captured size, and then random waves with sampled requests."""

import asyncio
import itertools
import math
import time
from collections.abc import Callable, Iterable, Mapping
from http import HTTPStatus
from pathlib import Path
from random import Random
from typing import NamedTuple

from cgcheck.core.live import Graph, LiveFacts
from cgcheck.diagnose.real.client import Client, Refused, Route
from cgcheck.diagnose.real.requests import Request
from cgcheck.diagnose.real.sender import MOST_SAMPLES, Sender

LONGEST_CONTEXT = 32_768
_TOKENS_A_WAVE, _WIDEST_WAVE, _MOST_NEW_TOKENS = 4096, 256, 48
_PADDED_WIDTH = 3
"""vLLM's default sizes pad this many requests to one more."""


class Amount(NamedTuple):
    """The waves go on until both are reached."""

    seconds: float
    steps: int
    seed: int


class Traffic:
    def __init__(self, client: Client, workers: Mapping[Path, LiveFacts], amount: Amount) -> None:
        """`workers` has their folders."""
        self._client, self._facts, self._amount = client, next(iter(workers.values())), amount
        self._rng, self._limits = Random(amount.seed), self._facts.limits
        self.sender = sender = Sender(client, workers, self._rng)
        self._requests, self._ranks, self._room = sender.requests, sender.ranks, sender.room
        self._others: list[Callable[[int], Request]] = []
        self.doing = "sending the first requests"

    async def send(self) -> None:
        self.sender.models = base, *adapters = await self._client.models()
        await self._find_other_kinds(Route(base))
        await self._short_requests(Route(base, self._ranks[0]))
        await self._wave(min(3, self._limits.max_num_seqs))
        graphs = [graph for graph in self._facts.serving.graphs if not graph.of_drafter]
        for count in sorted({min(graph.adapters, len(adapters)) for graph in graphs}):
            models = adapters[:count] or [base]
            self.doing = "prompts of each captured size"
            await self._each_prompt_size(graphs, models)
            self.doing = "decodes of each captured size"
            await self._each_width(graphs, models)
        if len(self._ranks) > 1 and self._requests.generates:
            self.doing = "prefixes on idle ranks"
            for rank in self._ranks:
                await self._prefix_on_an_idle_rank(Route(base, rank))
        self.doing = "shared prefixes"
        await self._shared_prefix(Route(base, self._ranks[0]))
        await self._prefix_left_beside_padding(Route(base, self._ranks[0]))
        if self._facts.serving.tokens_to_evict:
            self.doing = "filling the KV cache, so that the connector has to load a prefix"
            await self._evicted_prefix(Route(base, self._ranks[0]))
        self.doing = "chunked prefills"
        await self._chunked_prompts(Route(base, self._ranks[0]))
        self.doing = "long contexts"
        await self._long_contexts()
        self.doing, deadline = "random traffic", time.monotonic() + self._amount.seconds
        widest = min(self._limits.max_num_seqs, _WIDEST_WAVE)
        await self._wave(widest)
        while time.monotonic() < deadline or self.sender.pulse().number < self._amount.steps:
            await self._wave(self.sender.some(widest))

    async def _find_other_kinds(self, route: Route) -> None:
        """vLLM's own answer says whether it takes each."""
        for name, make in self._requests.others.items():
            try:
                answer = await self._client.send(request := make(2), route)
                self._others.append(make)
                if request.is_chat:
                    await self._unpadded(request, answer["usage"]["prompt_tokens"], route, name)
            except Refused as refusal:
                if refusal.status != HTTPStatus.NOT_FOUND:
                    self.sender.unchecked[name] = f"{name} requests ({refusal})"

    async def _unpadded(self, chat: Request, length: int, route: Route, salt: str) -> None:
        """Eager code may refuse an image or a sound beside padding, which skips the comparison."""
        graphs = (graph for graph in self._facts.serving.graphs if not graph.of_drafter)
        sizes = (g.tokens for g in graphs if not g.query and length <= g.tokens < self._room)
        if missing := min(sizes, default=length) - length:
            await self._client.send(chat.longer(missing, salt), route)

    async def _short_requests(self, route: Route) -> None:
        """These are compared within a few steps, before a fault can wreck or stall the server."""
        prompts = (self._requests.prompt(min(n, self._room // 2)) for n in (2, 3, 5))
        requests = [(self._requests.plain(p, min(3, self._room // 2)), True) for p in prompts]
        await self.sender.sampled(requests, route, most_steps_late=0)

    async def _each_prompt_size(self, graphs: list[Graph], models: list[str]) -> None:
        """One size at a time, so that it is a step's whole batch, with a part for each adapter."""
        if self._requests.transcribes:  # Its prompts run without a graph.
            return
        sizes = _with_padded(graph.tokens for graph in graphs if not graph.query)
        for size, rank in zip(sizes, itertools.cycle(self._ranks), strict=False):
            parts = max(math.ceil(size / self._room), min(size, len(models)))
            prompts = [self._requests.prompt((size + n) // parts) for n in range(parts)]
            shares = ((prompts[n :: len(models)], Route(m, rank)) for n, m in enumerate(models))
            await asyncio.gather(
                *(self.sender.send_all(own, 1, route) for own, route in shares if own)
            )

    async def _each_width(self, graphs: list[Graph], models: list[str]) -> None:
        """Starts the widest batch, and aborts its requests group by group."""
        query = 1 + self._facts.drafts
        uniform = [graph.requests for graph in graphs if graph.query]
        captured = uniform or [graph.tokens // query for graph in graphs]
        widths = [n for n in _with_padded(captured) if n <= self._limits.max_num_seqs]
        if not (self._requests.generates or self._requests.transcribes):
            return
        async with asyncio.TaskGroup() as tasks:
            groups = []
            for number, (narrower, width) in enumerate(itertools.pairwise([0, *widths[::-1]])):
                routes = (Route(models[number % len(models)], rank) for rank in self._ranks)
                held = (self.sender.keep_decoding(width - narrower, route) for route in routes)
                groups.append(list(map(tasks.create_task, held)))
            for width in widths:
                await self.sender.settle(width)
                for task in groups.pop():
                    task.cancel()

    async def _prefix_on_an_idle_rank(self, idle: Route) -> None:
        """A rank without requests joins the others' steps, and must leave its cache alone."""
        block = self._facts.setup.options["block_size"]
        prompt = self._requests.prompt(min(block + 2, self._room - 1))
        width = min(2, self._limits.max_num_seqs)
        async with asyncio.TaskGroup() as tasks:
            others = (Route(idle.model, rank) for rank in self._ranks if rank != idle.data_rank)
            busy = [tasks.create_task(self.sender.keep_decoding(width, route)) for route in others]
            await self.sender.settle(width)
            await self.sender.send_all([prompt], 1, idle)
            await self.sender.settle(width)
            for task in busy:
                task.cancel()
        await self._with_cached_prefixes([prompt], 1, idle)

    async def _shared_prefix(self, route: Route) -> None:
        """One request has all of a cached prompt, and another parts from it inside a block."""
        block, tokens = self._facts.setup.options["block_size"], min(4, self._room // 4)
        prompt = self._requests.prompt(min(3 * block + 2, self._room - tokens))
        await self.sender.send_all([prompt], 1, route)
        own = min(block // 2 + 2, len(prompt) // 2)
        prompts = prompt, prompt[: len(prompt) - own] + self._requests.prompt(own)
        await self._with_cached_prefixes(prompts, tokens, route)

    async def _prefix_left_beside_padding(self, route: Route) -> None:
        """A request fills a block and leaves, and its row in the graph becomes padding.

        If that row goes on writing the block, a later prefix-cache hit shows it.
        """
        block = self._facts.setup.options["block_size"]
        fits = self._limits.max_num_seqs > _PADDED_WIDTH and block + 4 < self._room
        if not (self._requests.generates and fits and block > 2):
            return
        request = self._requests.plain(self._requests.prompt(block - 2), 3)
        async with asyncio.TaskGroup() as tasks:
            busy = tasks.create_task(self.sender.keep_decoding(_PADDED_WIDTH, route))
            await self.sender.settle(_PADDED_WIDTH)
            answer = await self._client.send(request, route)
            await self.sender.settle(_PADDED_WIDTH)
            busy.cancel()
        prompt = request.with_answer(answer) + self._requests.prompt(2)
        await self._with_cached_prefixes([prompt], 1, route)

    async def _evicted_prefix(self, route: Route) -> None:
        """A cached prompt comes again after the GPU has lost it, beside another request."""
        block, tokens = self._facts.setup.options["block_size"], min(4, self._room // 4)
        prompt = self._requests.prompt(min(3 * block + 2, self._room - tokens))
        await self.sender.send_all([prompt], 1, route)
        # Only full blocks stay cached, and so push others out.
        length = min(self._room, max(block, _TOKENS_A_WAVE)) // block * block or self._room
        for _ in range(math.ceil(self._facts.serving.tokens_to_evict / length)):
            await self.sender.send_all([self._requests.prompt(length)], 1, route)
        prompts = self._requests.prompt(len(prompt)), prompt
        await self._with_cached_prefixes(prompts, tokens, route)

    async def _with_cached_prefixes(
        self, prompts: Iterable[list[int]], tokens: int, route: Route
    ) -> None:
        exact = not self._facts.serving.approximates_prefixes
        requests = [(self._requests.plain(prompt, tokens), exact) for prompt in prompts]
        await self.sender.sampled(requests, route)

    async def _chunked_prompts(self, route: Route) -> None:
        """Each prompt fits into a step alone. They come at once, so the scheduler splits some."""
        budget, tokens = self._limits.max_num_batched_tokens, min(2, self._room // 4)
        length = min(self._room - tokens, 2 * budget // 3)
        if self._requests.transcribes or length * MOST_SAMPLES < budget:
            return
        count = min(math.ceil(2 * budget / length) + 1, MOST_SAMPLES)
        requests = (
            self._requests.plain(self._requests.prompt(length), tokens) for _ in range(count)
        )
        await self.sender.sampled(
            [(request, True) for request in requests], route, most_steps_late=0
        )

    async def _long_contexts(self) -> None:
        tokens = min(8, self._room // 4)
        longest = min(self._room, LONGEST_CONTEXT) - tokens
        prompts = map(self._requests.prompt, (max(1, longest // 5), longest, min(3, longest)))
        await self.sender.sampled([(self._requests.plain(p, tokens), True) for p in prompts])

    async def _wave(self, width: int) -> None:
        """Requests arrive beside running ones, and some begin with another's prompt."""
        rng, prompts, requests = self._rng, list[list[int]](), []
        for _ in range(width):
            tokens = self.sender.some(min(_MOST_NEW_TOKENS, self._room // 2))
            room = self._room - tokens
            prompt = self._requests.prompt(
                self.sender.some(min(room, 4 * _TOKENS_A_WAVE // (3 + width)))
            )
            if shares := bool(prompts) and rng.random() < 0.25:
                other = rng.choice(prompts)
                prompt = rng.choice([other, other[: rng.randint(1, len(other))] + prompt])[:room]
            prompts.append(prompt)
            request = self._requests.plain(prompt, tokens)
            if self._others and rng.random() < 0.5:
                request = rng.choice(self._others)(tokens)
            requests.append((request, not (shares and self._facts.serving.approximates_prefixes)))
        await self.sender.sampled(requests)


def _with_padded(sizes: Iterable[int]) -> list[int]:
    """Each size, and one that gets padded to it, widest first."""
    return sorted({near for size in sizes for near in (size, size - 1) if near > 0}, reverse=True)
