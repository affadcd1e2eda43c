"""Reads and writes scenario files."""

import datetime
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import msgspec
import tomli_w
from msgspec import Struct
from msgspec.structs import replace

from cgcheck.core.engine_changes import EngineChanges
from cgcheck.core.errors import BadInput
from cgcheck.core.files import converted, read_toml
from cgcheck.core.secrets import masked
from cgcheck.scenarios.grammar import count_requests
from cgcheck.scenarios.long_form import Requests, RequestTable, long_form, name_key
from cgcheck.scenarios.scenario import Scenario, short_form
from cgcheck.scenarios.script import script_of

FORMAT = 1
MAX_SCENARIOS = 5000
MAX_NAME = 200
MAX_QUERIES = 1_000_000
_TOML_TIMES = (datetime.datetime, datetime.date, datetime.time)


class _Entry(Struct, omit_defaults=True, forbid_unknown_fields=True):
    name: str
    steps: list[str | dict[str, str]]
    about: str = ""
    requests: Requests | None = None
    engine: EngineChanges | None = None


class _File(Struct, forbid_unknown_fields=True):
    format: int = FORMAT
    scenario: list[_Entry] = []


def read_scenarios(path: Path) -> list[Scenario]:
    entries = read_toml(path, _File, FORMAT).scenario
    if not 1 <= len(entries) <= MAX_SCENARIOS:
        raise BadInput(
            f"{path}: has {len(entries)} [[scenario]] tables, and needs 1 to {MAX_SCENARIOS}"
        )
    if (queries := sum(map(_queries, entries))) > MAX_QUERIES:
        raise BadInput(
            f"{path}: its steps hold {queries:,} requests in all, and the limit is "
            f"{MAX_QUERIES:,}; split it"
        )
    scenarios = []
    for number, entry in enumerate(entries, 1):
        name = " ".join(entry.name.split())
        try:
            if not 1 <= len(name) <= MAX_NAME:
                raise BadInput(f"a name has 1 to {MAX_NAME} characters")
            scenarios.append(_scenario(name, entry))
        except BadInput as error:
            raise BadInput(f"{path}: scenario {number} ({name[:MAX_NAME]!r}): {error}") from None
    return scenarios


def scenario_of(steps: Sequence[object], requests: Mapping[str, object] | None) -> Scenario:
    """From what a file's table would hold."""
    try:
        table = {"name": "steps", "steps": list(steps), "requests": requests and dict(requests)}
        scenario = _scenario("", converted(table, _Entry))
    except msgspec.ValidationError as error:
        raise BadInput(str(error)) from None
    return replace(scenario, name=scenario.text)


def _queries(entry: _Entry) -> int:
    """A few bytes can stand for thousands, so they are counted before any is made."""
    contexts = {
        name_key(name): each.context if isinstance(each, RequestTable) else each
        for name, each in (entry.requests or {}).items()
    }
    sizes = {name: len(each) for name, each in contexts.items() if isinstance(each, list)}
    return sum(
        count_requests(step)
        if isinstance(step, str)
        else sum(sizes.get(name_key(n), 1) for n in step)
        for step in entry.steps
    )


def _scenario(name: str, entry: _Entry) -> Scenario:
    texts = [step for step in entry.steps if isinstance(step, str)]
    if entry.requests is not None:
        scenario = long_form(name, entry.requests, entry.steps)
    elif len(texts) == len(entry.steps):
        scenario = short_form(name, texts)
    else:
        raise BadInput("a step that names requests needs a `requests` table beside `steps`")
    return replace(scenario, about=masked(entry.about.strip()), engine=entry.engine)


def scenario_file(scenarios: Iterable[Scenario]) -> str:
    entries = msgspec.to_builtins(list(map(_entry, scenarios)), builtin_types=_TOML_TIMES)
    return tomli_w.dumps({"format": FORMAT, "scenario": entries})


def _entry(scenario: Scenario) -> _Entry:
    """In the short form, where that says it all."""
    requests, steps = script_of(scenario).spelt()
    entry = _Entry(scenario.name, steps, scenario.about, requests, scenario.engine)
    short = replace(scenario, engine=None).is_short
    return replace(entry, steps=scenario.text.split(","), requests=None) if short else entry
