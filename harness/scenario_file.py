"""Scenario files."""

from pathlib import Path

from msgspec import Struct

from harness.documents import read_toml
from harness.errors import BadInput
from harness.scenario import Scenario, short_form

FORMAT = 1
MAX_SCENARIOS = 5000
MAX_NAME = 200


class _Entry(Struct, forbid_unknown_fields=True):
    name: str
    steps: list[str]
    about: str = ""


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
            scenarios.append(short_form(name, entry.steps, entry.about.strip()))
        except BadInput as error:
            raise BadInput(f"{path}: scenario {number} ({name[:MAX_NAME]!r}): {error}") from None
    return scenarios
