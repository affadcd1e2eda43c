"""Translates what earlier releases of cgcheck wrote. Their keys appear nowhere else."""

from typing import Any

from msgspec import Struct
from msgspec.structs import asdict, replace

from cgcheck.bugs.matcher import CAUSES
from cgcheck.core.errors import BadInput
from cgcheck.core.files import converted
from cgcheck.core.finding import Kind
from cgcheck.core.known import Bounds, KnownBug, RequestFilter, StepFilter, Trigger
from cgcheck.core.spec import Kernel, Mode
from cgcheck.core.step import BatchKind

_Range = tuple[int, int] | None
_SOME, _SEVERAL = Bounds(1), Bounds(2)
_WRONG_ROWS = ("output-mismatch", "reference-mismatch")


class _Step(Struct, frozen=True, forbid_unknown_fields=True):
    requests: _Range = None
    query: _Range = None
    length: _Range = None
    chunk: _Range = None
    one_token: _Range = None
    padded_prompt: _Range = None
    room: _Range = None
    uniform: bool = False
    drafts_end: bool = False
    uneven_decodes: bool = False
    chunk_behind_prompt: bool = False


class _Entry(Struct, frozen=True, forbid_unknown_fields=True):
    backend: str
    finding: Kind | tuple[Kind, ...]
    reason: str
    link: str = ""
    vllm: str = ""
    capability: str = ""
    kernel: Kernel | None = None
    mode: Mode | None = None
    batch: BatchKind | None = None
    padded: bool | None = None
    engine: str | None = None
    scenario: str | None = None
    decodes_within: int | None = None
    trigger: _Step | None = None
    step: _Step | None = None
    faint: _Step | None = None


def is_released_entry(table: dict[str, Any]) -> bool:
    """A known failure that names only kinds of finding. One file may have both forms."""
    return any(key.strip().lower() == "finding" for key in table)


def known_bug(name: str, table: dict[str, Any]) -> KnownBug:
    entry = converted(table, _Entry)
    within = entry.decodes_within
    decodes = None if within is None else _Step(uniform=True, length=(1, within))
    steps = [(_step("step", entry.step) or _step("decodes_within", decodes), True)]
    if entry.step and decodes:  # Only a case with both kinds of step was sure to fail.
        steps = [(steps[0][0], False)]
    steps += [(_step(key, s), False) for key in ("faint", "trigger") if (s := getattr(entry, key))]
    kept = "backend", "capability", "kernel", "mode", "batch", "padded", "engine", "scenario"
    base = Trigger((), **{key: getattr(entry, key) for key in kept})
    triggers = (
        replace(base, findings=findings, step=step, must_fail=must_fail)
        for findings in _findings(entry)
        for step, must_fail in steps
    )
    return KnownBug(name, entry.reason, tuple(triggers), entry.link, vllm=entry.vllm)


def _findings(entry: _Entry) -> list[tuple[str, ...]]:
    """Such an entry listed only causes. Of their effects, it keeps the wrong rows."""
    if not (kinds := (entry.finding,) if isinstance(entry.finding, str) else entry.finding):
        raise BadInput("`finding` is empty")
    causes = [kind for kind in kinds if kind in CAUSES]
    others = [kind for kind in kinds if kind not in CAUSES]
    groups = [
        [*causes, *_WRONG_ROWS] if causes else [],
        [*others, *_WRONG_ROWS] if "output-mismatch" in others else others,
    ]
    return [tuple(f"{kind}: *" for kind in dict.fromkeys(group)) for group in groups if group]


def _step(key: str, old: _Step | None) -> StepFilter | None:
    if not old:
        return None
    if old == _Step():
        raise BadInput(f"`{key}` needs one of {', '.join(old.__struct_fields__)}")
    bounds = {}
    for name, value in asdict(old).items():
        if isinstance(value, tuple):
            if not (least := int(name not in ("requests", "room"))) <= value[0] <= value[1]:
                raise BadInput(f"`{key}.{name}` must be [least, most], from {least} up")
            # A padded prompt is its context and one token.
            bounds[name] = Bounds(*(each - (name == "padded_prompt") for each in value))
    some = {
        "chunk": [RequestFilter(decode=False, tokens=bounds.get("chunk"))],
        "one_token": [RequestFilter(tokens=1, length=bounds.get("one_token"))],
        "padded_prompt": [RequestFilter(placeholders=True, context=bounds.get("padded_prompt"))],
        "room": [RequestFilter(room=bounds.get("room"))],
        "drafts_end": [RequestFilter(decode=True, drafts=0, accepted=_SOME)],
        "uneven_decodes": [RequestFilter(missing_drafts=_SOME)],
        "chunk_behind_prompt": [
            RequestFilter(tokens=_SEVERAL, context=_SOME),
            RequestFilter(tokens=_SEVERAL, context=0, longer=0),
        ],
    }
    every = RequestFilter(tokens=bounds.get("query"), length=bounds.get("length"))
    return StepFilter(
        requests=bounds.get("requests"),
        uniform=old.uniform or None,
        all=None if every == RequestFilter() else every,
        any=tuple(each for name, wanted in some.items() if getattr(old, name) for each in wanted),
    )
