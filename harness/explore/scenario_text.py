"""Writes scenario files."""

import json
import re
from collections.abc import Iterable
from typing import Any

import msgspec
from msgspec.structs import asdict, replace

from harness.explore.script import script_of
from harness.scenario import OwnEngine, Scenario
from harness.scenario_file import FORMAT


def scenario_file(scenarios: Iterable[Scenario]) -> str:
    return "\n\n".join([f"format = {FORMAT}", *map(_entry, scenarios)]) + "\n"


def _entry(scenario: Scenario) -> str:
    """In the short form, where that says it all."""
    lines = ["[[scenario]]", f"name = {_value(scenario.name)}"]
    lines += [f"about = {_value(scenario.about)}"] * bool(scenario.about)
    if replace(scenario, engine=None).is_short:
        lines.append(f"steps = {_value([step.text for step in scenario.steps])}")
    else:
        requests, steps = script_of(scenario).spelt()
        lines += [f"requests = {_value(requests)}", "steps = ["]
        lines += [*(f"  {_value(step)}," for step in steps), "]"]
    if scenario.engine:
        plain = asdict(OwnEngine())
        changed = {k: v for k, v in asdict(scenario.engine).items() if v != plain[k]}
        lines += ["", "[scenario.engine]", *(f"{k} = {_value(v)}" for k, v in changed.items())]
    return "\n".join(lines)


def _value(value: Any) -> str:
    match value:
        case msgspec.Struct():
            return _value(asdict(value))
        case dict():
            pairs = (f"{_key(key)} = {_value(item)}" for key, item in value.items())
            return f"{{ {', '.join(pairs)} }}"
        case list() | tuple():
            return f"[{', '.join(map(_value, value))}]"
        case str():
            # TOML's escapes are JSON's, and it has one control character more.
            return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
        case bool():
            return str(value).lower()
        case _:
            return str(value)


def _key(key: str) -> str:
    return key if re.fullmatch(r"[\w-]+", key, re.ASCII) else _value(key)
