"""Keeps the books of a scenario while it is generated, so that it stays within the limits."""

from dataclasses import dataclass

from cgcheck.core.limits import Limits
from cgcheck.scenarios.scenario import Share
from cgcheck.scenarios.script import Action, Actions, Script, Verb


@dataclass
class Request:
    number: int
    length: int
    running: bool
    """It has computed tokens of its own."""
    held: int = 0
    """Its tokens in the cache, with the drafts that were rejected last."""
    lost: int = 0
    """Its length when it was last preempted."""
    decoded: bool = False
    finished: bool = False
    shares: bool = False

    def can(self, verb: Verb) -> bool:
        if verb == "pad":
            return not (self.running or self.lost)
        if verb == "prompt":
            return not self.decoded
        return self.running and self.length > self.lost


class Traffic:
    """A request with a context is prefilled first, so it counts against every earlier step."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self.longest = limits.max_model_len - 1
        """vLLM's scheduler keeps a place for the token that is sampled last."""
        self.requests: list[Request] = []
        self.tokens = self._arrivals = 0
        self._contexts: dict[int, int] = {}
        self._shares: list[Share] = []
        self._steps: list[Actions] = []
        self._acts: dict[int, Action] = {}
        self._starts: dict[int, int] = {}
        self._seats = self._held = self._most_seats = self._most_held = 0

    @property
    def script(self) -> Script:
        return Script(self._contexts, self._steps, self._shares)

    @property
    def live(self) -> list[Request]:
        return [request for request in self.requests if not request.finished]

    def is_free(self, request: Request) -> bool:
        """It can still be given something to do in this step."""
        return not request.finished and request.number not in self._acts

    def room_for(self, request: Request) -> int:
        """The most tokens that it can be given in this step."""
        if not request.held and self._seats >= self._limits.max_num_seqs:
            return 0
        cache = self._limits.cache_tokens - (self._held - request.held) - request.length
        budget = self._limits.max_num_batched_tokens - self.tokens
        return min(self.longest - request.length, cache, budget)

    def arrive(self, context: int, tokens: int) -> Request | None:
        """With as much of that context as leaves room for `tokens` more."""
        if not context:
            return self._new(0, running=False)
        room = self._limits.cache_tokens - max(self._most_held, self._held + tokens)
        context = min(context, room, self.longest - tokens)
        if context < 1 or max(self._most_seats, self._seats) >= self._limits.max_num_seqs:
            return None
        request = self._new(context, running=True)
        self._most_seats, self._most_held = self._most_seats + 1, self._most_held + context
        self._hold(request, context)
        return request

    def sources(self, block: int) -> list[tuple[Request, int]]:
        """With their lengths so far. They act in this step, so their blocks are still cached."""
        acting = ((self.requests[number], start) for number, start in self._starts.items())
        return [(r, start) for r, start in acting if start >= block and not (r.lost or r.shares)]

    def share(self, source: Request, tokens: int) -> Request:
        request = self._new(tokens, running=False)
        request.shares = True
        self._shares.append(Share(request.number, source.number, tokens))
        return request

    def add(self, action: Action) -> None:
        request = self.requests[action.request]
        self._acts[action.request], self._starts[action.request] = action, request.length
        self.tokens += action.tokens
        self._hold(request, request.length + action.tokens)
        request.length = action.length_after(request.length)
        request.running, request.decoded = True, action.verb != "prompt"

    def preempt(self, request: Request) -> None:
        self._acts[request.number] = Action(request.number, "preempt")
        self._hold(request, 0)
        request.lost, request.length = max(request.lost, request.length), 0
        request.running = request.decoded = False

    def finish(self, request: Request) -> None:
        self._hold(request, 0)
        request.finished = True

    def start_over(self) -> None:
        """For a step in which nobody could do anything."""
        for request in self.live:
            self.finish(request)
        self.add(Action(self._new(0, running=False).number, "prompt", 1))

    def end_step(self) -> Actions:
        self._steps.append(actions := list(self._acts.values()))
        self._most_seats = max(self._most_seats, self._seats)
        self._most_held = max(self._most_held, self._held)
        for request in self.requests[len(self.requests) - self._arrivals :]:
            if request.number not in self._acts:
                self.finish(request)
        self._acts, self._starts, self.tokens, self._arrivals = {}, {}, 0, 0
        return actions

    def _new(self, context: int, running: bool) -> Request:
        self.requests.append(request := Request(len(self.requests), context, running))
        self._contexts[request.number] = context
        self._arrivals += 1
        return request

    def _hold(self, request: Request, tokens: int) -> None:
        self._seats += bool(tokens) - bool(request.held)
        self._held += tokens - request.held
        request.held = tokens
