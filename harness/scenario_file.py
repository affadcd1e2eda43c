"""Scenario files."""

from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from harness.documents import read_toml
from harness.errors import BadInput
from harness.long_form import Requests, long_form
from harness.own_engine import check_own_engine
from harness.scenario import OwnEngine, Scenario, short_form

FORMAT = 1
MAX_SCENARIOS = 5000
MAX_NAME = 200


class _Entry(Struct, forbid_unknown_fields=True):
    name: str
    steps: list[str | dict[str, str]]
    about: str = ""
    requests: Requests | None = None
    engine: OwnEngine | None = None


class _File(Struct, forbid_unknown_fields=True):
    format: int = FORMAT
    scenario: list[_Entry] = []


def read_scenarios(path: Path) -> list[Scenario]:
    entries = read_toml(path, _File, FORMAT).scenario
    if not 1 <= len(entries) <= MAX_SCENARIOS:
        raise BadInput(
            f"{path}: has {len(entries)} [[scenario]] tables, and needs 1 to {MAX_SCENARIOS}"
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


def _scenario(name: str, entry: _Entry) -> Scenario:
    texts = [step for step in entry.steps if isinstance(step, str)]
    if entry.requests is not None:
        scenario = long_form(name, entry.requests, entry.steps)
    elif len(texts) == len(entry.steps):
        scenario = short_form(name, texts)
    else:
        raise BadInput("a step that names requests needs a `requests` table beside `steps`")
    if entry.engine:
        check_own_engine(entry.engine)
    return replace(scenario, about=entry.about.strip(), engine=entry.engine)
