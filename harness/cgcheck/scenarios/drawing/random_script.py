"""Generates scenarios that vLLM's scheduler could have made, leaning toward an engine's edges."""

import math
from collections.abc import Sequence
from random import Random

from cgcheck.core.spec import DRAFTS_BY_BATCH, Setup
from cgcheck.core.step import Pause
from cgcheck.scenarios.drawing.kinds import of_its_kind
from cgcheck.scenarios.drawing.numbers import near, spread, windows
from cgcheck.scenarios.drawing.traffic import Request, Traffic
from cgcheck.scenarios.script import Action, Actions, Script, Verb

_ECHOED = ("decode", "prompt")
_PAUSES: Sequence[tuple[Pause, ...]] = (
    ("sleep1", "wake"),
    ("sleep2", "wake", "reload"),
    ("reload",),
)


def draw_script(rng: Random, setup: Setup, blocks: Sequence[int], steps: int) -> Script:
    if setup.takes_pauses and steps > 1 and rng.random() < 0.5:
        cut = rng.randint(1, steps - 1)
        first, rest = (draw_script(rng, setup, blocks, count) for count in (cut, steps - cut))
        return first.followed_by(rest, rng.choice(_PAUSES)) if rest.steps[0] else first
    generator = _Generator(rng, setup, blocks)
    for _ in range(steps):
        generator.go_on()
    script = of_its_kind(generator.traffic.script, rng, setup)
    if (ranks := setup.ranks.data) == 1:
        return script
    weights = [rng.choice((0.01, 0.2, 1)) for _ in range(ranks)]
    homes = rng.choices(range(ranks), weights, k=len(script.contexts))
    return script._replace(ranks=dict(zip(script.contexts, homes, strict=True)))


class _Generator:
    def __init__(self, rng: Random, setup: Setup, blocks: Sequence[int]) -> None:
        def rarely(chance: float) -> float:
            return rng.choice((0, chance, 3 * chance))

        self._rng, self._setup, self._blocks = rng, setup, blocks
        self.traffic = Traffic(setup.limits)
        self._prefix_block = math.lcm(setup.prefix_block, *blocks)
        # Each scenario draws its own chances, since one with a bit of everything repeats nothing.
        self._chances = {
            "idle": rarely(0.1),
            "finish": rarely(0.1),
            "preempt": 0 if setup.vllm_scheduler or setup.kind.pooling else rarely(0.15),
            "sit out": rarely(0.15),
            "uniform": rng.choice((0.2, 0.6, 0.9)),
            "echo": rarely(0.2),
            "lookalike": rarely(0.1),
            "share": rarely(0.25) if self._prefix_block else 0,
        }
        if setup.drafts and DRAFTS_BY_BATCH not in setup.speculation:
            self._chances["pad"] = rarely(0.15)
        self._most_requests = max(spread(rng, 1, setup.limits.max_num_seqs) for _ in range(2))
        self._latest: Actions = ()

    def go_on(self) -> None:
        traffic, chances = self.traffic, self._chances
        if not self._happens(chances["idle"]):
            live = traffic.live
            for request in live:
                if request.length >= traffic.longest or self._happens(chances["finish"]):
                    traffic.finish(request)
                elif request.length and self._happens(chances["preempt"] * min(1, 3 / len(live))):
                    traffic.preempt(request)
            if self._latest and self._happens(chances["echo"]):
                self._echo()
            elif self._happens(chances["uniform"]):
                self._uniform()
            else:
                self._mixed()
            if not traffic.tokens:
                traffic.start_over()
        actions = traffic.end_step()
        self._latest = [action for action in actions if action.verb in _ECHOED] or self._latest

    def _uniform(self) -> None:
        """All requests decode, or have a prompt chunk that looks like a decode."""
        limits = self._setup.limits
        tokens, widest = self._rng.choice(list(self._setup.decode_widths.items()))
        ready = [request for request in self._willing() if request.can("decode")]
        edges = [*(-(-size // tokens) for size in limits.capture_sizes), widest]
        width = self._rng.choice([len(ready) or 1, near(self._rng, edges), self._width()])
        for request in [*ready, *[None] * width][:width]:
            if not request and "pad" in self._chances and self._happens(self._chances["pad"]):
                self._arrive_padded(tokens)
                continue
            lookalike = self._happens(self._chances["lookalike"])
            context = 0 if lookalike and self._happens(0.3) else self._length(width)
            if request := request or self.traffic.arrive(context, tokens):
                prompts = (lookalike or not request.length) and request.can("prompt")
                self._act(request, "prompt" if prompts else "decode", tokens)

    def _arrive_padded(self, tokens: int) -> None:
        """With one token that the prefix cache lacks."""
        request = self._sharer() or self.traffic.arrive(0, tokens)
        if request and self.traffic.room_for(request) >= tokens:
            self.traffic.add(Action(request.number, "pad", tokens, tokens - 1))

    def _mixed(self) -> None:
        rng, limits = self._rng, self._setup.limits
        prompting: list[Request | None] = []
        ragged = self._happens(0.5)
        for request in self._willing():
            if request.can("decode") and not (request.can("prompt") and self._happens(0.4)):
                drafts = rng.randint(0, self._setup.drafts) if ragged else self._setup.drafts
                self._act(request, "decode", 1 + drafts)
            else:
                prompting.append(request)
        prompting += [None] * rng.choice([0 if prompting else 1, 1, 2, self._width()])
        edges = [*limits.capture_sizes, spread(rng, 1, limits.max_num_batched_tokens)]
        total = near(rng, edges if self._happens(0.95) else [limits.max_num_batched_tokens])
        for left, waiting in zip(range(len(prompting), 0, -1), prompting, strict=True):
            if member := waiting or self._newcomer():
                room = total - self.traffic.tokens - (left - 1)
                self._act(member, "prompt", self._chunk(member, room, last=left == 1))

    def _echo(self) -> None:
        """The step before, with one thing changed, as a plan that is reused could overlook."""
        rng, actions = self._rng, list(self._latest)
        prompts = [index for index, action in enumerate(actions) if action.verb == "prompt"]
        replaced = rng.randrange(len(actions) + 1)
        if len(prompts) > 1 and self._happens(0.7):
            one, other = rng.sample(prompts, 2)
            both = actions[one].tokens + actions[other].tokens
            actions[one] = actions[one]._replace(tokens=rng.randint(1, both - 1))
            actions[other] = actions[other]._replace(tokens=both - actions[one].tokens)
        for index, action in enumerate(actions):
            request: Request | None = self.traffic.requests[action.request]
            assert request is not None
            if index == replaced or not (
                self.traffic.is_free(request) and request.can(action.verb)
            ):
                request = self.traffic.arrive(request.length or request.lost, action.tokens)
            if request:
                self._act(request, action.verb, action.tokens)

    def _willing(self) -> list[Request]:
        free = filter(self.traffic.is_free, self.traffic.live)
        willing = [request for request in free if not self._happens(self._chances["sit out"])]
        if self._happens(0.3):
            self._rng.shuffle(willing)
        return willing

    def _newcomer(self) -> Request | None:
        if self._happens(self._chances["share"]) and (request := self._sharer()):
            return request
        return self.traffic.arrive(self._length(1) if self._happens(0.4) else 0, 1)

    def _sharer(self) -> Request | None:
        if not ((block := self._prefix_block) and (sources := self.traffic.sources(block))):
            return None
        source, length = self._rng.choice(sources)
        return self.traffic.share(source, block * self._rng.randint(1, length // block))

    def _chunk(self, request: Request, room: int, last: bool) -> int:
        if request.lost > request.length and self._happens(0.6):
            return request.lost + 1 - request.length
        if self._happens(0.25) and (to_edge := self._length(1) - request.length) > 0:
            return to_edge
        if room < 1:
            return self._rng.randint(1, 2 + self._setup.drafts)
        return room if last else spread(self._rng, 1, room)

    def _act(self, request: Request, verb: Verb, tokens: int) -> None:
        tokens = min(tokens, self.traffic.room_for(request))
        if tokens > 0 and request.can(verb):
            drafts = tokens - 1 if verb == "decode" else 0
            rejected = self._rng.choice([0, drafts, self._rng.randint(0, drafts)])
            self.traffic.add(Action(request.number, verb, tokens, rejected))

    def _width(self) -> int:
        return spread(self._rng, 1, self._most_requests)

    def _length(self, among: int) -> int:
        """Just short of an edge, so that the next steps reach and cross it."""
        rng, longest = self._rng, self.traffic.longest
        fair = max(1, min(longest, self._setup.limits.cache_tokens // (2 * among)))
        some, block = spread(rng, 1, fair), rng.choice(self._blocks)
        edges = [block * -(-some // block), 1 << some.bit_length(), some, rng.randint(2, 6)]
        edges += windows(self._setup)
        edge = longest if self._happens(0.15 / among) else rng.choice(edges)
        return max(1, min(edge - rng.randint(0, 3 + self._setup.drafts), longest - 1))

    def _happens(self, chance: float) -> bool:
        return self._rng.random() < chance
