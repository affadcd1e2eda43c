"""Gives each setup the scenarios that it can run."""

import functools
from collections.abc import Sequence

from msgspec.structs import replace

from harness.errors import BadInput, choose
from harness.matrix_file import Row
from harness.own_engine import changed_setup
from harness.scenario import Scenario
from harness.schedule import beyond_limits
from harness.spec import Setup


def place(rows: Sequence[Row], scenarios: Sequence[Scenario]) -> list[Row]:
    """Adds the setups that scenarios ask for, and refuses a scenario that no setup can run."""
    by_name = {row.setup.name: row for row in rows}
    placed: dict[str, list[Scenario]] = {name: [] for name in by_name}
    for scenario in scenarios:
        try:
            for row in _homes(rows, scenario):
                by_name.setdefault(row.setup.name, row)
                placed.setdefault(row.setup.name, []).append(scenario)
        except BadInput as error:
            raise BadInput(f"scenario {scenario.name[:200]!r}: {error}") from None
    return [replace(row, scenarios=tuple(placed[name])) for name, row in by_name.items()]


def fits(rows: Sequence[Row], scenario: Scenario) -> bool:
    try:
        return bool(_homes(rows, scenario))
    except BadInput:
        return False


def _homes(rows: Sequence[Row], scenario: Scenario) -> list[Row]:
    if engine := scenario.engine:
        if engine.setup is not None:
            name = choose("setup", engine.setup, (row.setup.name for row in rows))
            rows = [row for row in rows if row.setup.name == name]
        rows = [replace(row, setup=changed_setup(row.setup, engine)) for row in rows]
    too_large = functools.cache(functools.partial(beyond_limits, scenario))
    reasons = [too_large(row.setup.limits) or _lacking(row.setup, scenario) for row in rows]
    if all(reasons):
        raise BadInput(f"no setup can run it. On {rows[0].setup.name}, {reasons[0]}")
    return [row for row, reason in zip(rows, reasons, strict=True) if not reason]


def _lacking(setup: Setup, scenario: Scenario) -> str | None:
    if scenario.drafts > setup.drafts:
        return f"it has {scenario.drafts} drafts, and `engine.drafts` is {setup.drafts}"
    if setup.own_scheduler:
        preempts = any(step.preempted for step in scenario.steps)
        if setup.drafts or preempts or scenario.steps[-1].kind != "decode":
            return "vLLM's scheduler runs those that end in a decode, with no drafts or preemption"
        return None
    block = setup.options.get("enable_prefix_caching") and setup.options.get("block_size")
    if any(not isinstance(block, int) or not block or s.tokens % block for s in scenario.shares):
        return (
            "a shared prefix needs the options `enable_prefix_caching` and a `block_size` "
            "that divides it"
        )
    return None
