"""The long form of scenarios, which names its requests and says what each does in a step."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import replace

from cgcheck.core.errors import BadInput, choose
from cgcheck.core.ranks import MOST_RANKS
from cgcheck.core.step import IDLE, Query, Step
from cgcheck.scenarios.grammar import MAX_REQUESTS
from cgcheck.scenarios.pauses import check_pauses, with_pauses
from cgcheck.scenarios.scenario import Inputs, Scenario, Share, check_last_step, check_step_count

ACTIONS = "decode, prompt N, prompt 1 pad K, draft K, draft K accept A [B ...], preempt and resume"
_ACTION = re.compile(
    r"decode|preempt|resume|prompt (?P<prompt>\d{1,9})|prompt 1 pad (?P<pad>[1-9]\d{0,8})"
    r"|draft (?P<drafts>\d{1,9})(?: accept(?P<accepted>(?: \d{1,9})+))?",
    re.ASCII,
)
_MOST_QUERIES = 200_000


class RequestTable(Struct, omit_defaults=True, forbid_unknown_fields=True):
    prefix: str | None = None
    shared: int = 0
    context: int | list[int] | None = None
    rank: Annotated[int, Meta(ge=0, lt=MOST_RANKS)] | None = None
    pair: Annotated[int, Meta(ge=0)] = 0
    audio: Annotated[int, Meta(ge=0)] = 0


Requests = dict[str, int | list[int] | RequestTable]
"""By name, the context of one request, or those of a group that always acts together."""


@dataclasses.dataclass
class _Request:
    number: int
    length: int
    running: bool
    """It has computed tokens of its own, so it can decode."""
    source: "_Request | None" = None
    shared: int = 0
    rank: int | None = None
    lost: int | None = None
    """How many tokens it had when it was preempted, until it comes back."""
    seen: bool = False


def long_form(name: str, requests: Requests, steps: Sequence[str | Mapping[str, str]]) -> Scenario:
    check_step_count(len(steps))
    groups = _declare(requests)
    made = []
    queries = 0
    for number, (pauses, step) in enumerate(with_pauses(steps), 1):
        try:
            made.append(replace(_step(step, groups), pauses=pauses))
        except BadInput as error:
            raise BadInput(f"step {number}: {error}") from None
        if (queries := queries + len(made[-1].queries)) > _MOST_QUERIES:
            raise BadInput(f"the steps of a scenario hold at most {_MOST_QUERIES} requests in all")
    check_last_step(made[-1])
    for group, members in groups.items():
        if not members[0].seen:
            raise BadInput(f"no step names the request {group!r}")
    everyone = [request for members in groups.values() for request in members]
    shares = tuple(Share(r.number, r.source.number, r.shared) for r in everyone if r.source)
    check_pauses(made, ((share.request, share.source) for share in shares))
    placed = any(request.rank is not None for request in everyone)
    ranks = tuple((request.source or request).rank or 0 for request in everyone if placed)
    tables = ((name, entry) for name, entry in requests.items() if isinstance(entry, RequestTable))
    inputs = tuple(
        Inputs(request.number, entry.pair, entry.audio)
        for group, entry in tables
        for request in groups[name_key(group)]
        if entry.pair or entry.audio
    )
    return Scenario(name, tuple(made), shares=shares, ranks=ranks, inputs=inputs)


def _declare(requests: Requests) -> dict[str, list[_Request]]:
    groups: dict[str, list[_Request]] = {}
    count = 0
    for name, entry in requests.items():
        shared, rank = (entry.shared, entry.rank) if isinstance(entry, RequestTable) else (0, None)
        given = entry.context if isinstance(entry, RequestTable) else entry
        contexts = given if isinstance(given, list) else [shared if given is None else given]
        if not contexts or min(contexts) < max(shared, 0):
            raise BadInput(f"request {name!r} needs a context of at least {max(shared, 0)} tokens")
        if name_key(name) in groups:
            raise BadInput(f"the request {name!r} is given twice")
        if count + len(contexts) > MAX_REQUESTS:
            raise BadInput(f"a scenario has at most {MAX_REQUESTS} requests")
        groups[name_key(name)] = [
            _Request(number, context, running=context > shared, shared=shared, rank=rank)
            for number, context in enumerate(contexts, count)
        ]
        count += len(contexts)
    for name, entry in requests.items():
        if isinstance(entry, RequestTable) and (entry.prefix is not None or entry.shared):
            _link(name, entry, groups)
    return groups


def _link(name: str, entry: RequestTable, groups: dict[str, list[_Request]]) -> None:
    source, *others = groups[choose("request", entry.prefix or "", groups)]
    if entry.shared < 1:
        raise BadInput(f"request {name!r} must share at least 1 token")
    if others or source.shared:
        raise BadInput(f"the prefix of {name!r} must be one request, with no prefix of its own")
    if entry.rank not in (None, source.rank or 0):
        raise BadInput(f"request {name!r} must be on the rank of its prefix, whose cache it shares")
    for request in groups[name_key(name)]:
        request.source = source
        if request.running:
            _check_prefix(request, name)


def _check_prefix(request: _Request, name: str) -> None:
    if request.source and request.source.length < request.shared:
        raise BadInput(
            f"request {name!r} shares {request.shared} tokens, and its prefix has only "
            f"{request.source.length} by then"
        )


def _step(step: str | Mapping[str, str], groups: dict[str, list[_Request]]) -> Step:
    if isinstance(step, str):
        if name_key(step) != IDLE:
            raise BadInput(
                f'with `requests`, a step is a table, "idle" or a pause, not {step[:80]!r}'
            )
        return Step(())
    actions: dict[str, re.Match[str]] = {}
    for given, text in step.items():
        name = name_key(given) if name_key(given) in groups else choose("request", given, groups)
        if not (action := _ACTION.fullmatch(name_key(text))):
            raise BadInput(f"unknown action {text[:80]!r}. The actions are {ACTIONS}")
        if actions.setdefault(name, action) is not action:
            raise BadInput(f"the request {name!r} is given twice")
        if not groups[name][0].seen and not groups[name][0].running:
            _check_prefix(groups[name][0], name)
    queries, preempted = [], []
    for name, action in actions.items():
        for index, request in enumerate(groups[name]):
            if query := _act(request, name, action, index):
                queries.append(query)
            else:
                preempted.append(request.number)
    if not queries:
        raise BadInput("no request computes anything")
    return Step(tuple(queries), tuple(preempted))


def _act(request: _Request, name: str, action: re.Match[str], index: int) -> Query | None:
    start = request.length
    if action[0] == "preempt":
        if not (request.seen and request.running):
            raise BadInput(f"{name!r} can be preempted only after a step of its own")
        request.length, request.running, request.lost = 0, False, start
        return None
    if action[0] == "resume":
        if request.lost is None:
            raise BadInput(f"{name!r} can resume only after it was preempted")
        query = Query(request.number, 0, request.lost + 1, decode=False)
    elif pad := int(action["pad"] or 0):
        if request.running:
            raise BadInput(f"{name!r} is running, and vLLM pads only a request that arrives")
        query = Query(request.number, start, 1 + pad, True, rejected=pad, placeholders=True)
    elif action["prompt"]:
        if int(action["prompt"]) == 0:
            raise BadInput("a prompt chunk has at least 1 token")
        query = Query(request.number, start, int(action["prompt"]), decode=False)
    else:
        if not request.running:
            raise BadInput(f"{name!r} cannot decode before it has computed a prompt")
        drafts = int(action["drafts"] or 0)
        accepted = [int(count) for count in (action["accepted"] or str(drafts)).split()]
        if max(accepted) > drafts:
            raise BadInput(f"{name!r} cannot accept {max(accepted)} of {drafts} drafts")
        rejected = drafts - accepted[index % len(accepted)]
        query = Query(request.number, start, 1 + drafts, decode=True, rejected=rejected)
    request.length, request.lost = query.kept, None
    request.running = request.seen = True
    return query


def name_key(text: str) -> str:
    return " ".join(text.lower().split())
