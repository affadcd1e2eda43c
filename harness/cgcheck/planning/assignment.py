"""Gives each setup the scenarios that it can run."""

import functools
from collections import defaultdict
from collections.abc import Collection, Sequence

from msgspec.structs import replace

from cgcheck.core.engine_changes import EngineChanges, changed_setup
from cgcheck.core.errors import BadInput, choose
from cgcheck.core.spec import DRAFTS_BY_BATCH, Setup
from cgcheck.planning.matrix import MatrixEntry
from cgcheck.scenarios.kinds import why_not_of_its_kind
from cgcheck.scenarios.scenario import Scenario
from cgcheck.scenarios.schedule import beyond_limits


def assign_scenarios(
    entries: Sequence[MatrixEntry], scenarios: Sequence[Scenario], asked: Collection[str] = ()
) -> list[MatrixEntry]:
    """Adds the setups that scenarios ask for, and refuses a scenario that no setup can run.

    `asked` are the slugs of those that the user has given or named.
    """
    by_name = {entry.setup.name: entry for entry in entries}
    assigned: defaultdict[str, list[Scenario]] = defaultdict(list)
    for_the_grid: defaultdict[str, list[Scenario]] = defaultdict(list)
    for scenario in scenarios:
        due = scenario.ranks or scenario.engine or scenario.inputs or scenario.slug in asked
        try:
            for entry in _homes(entries, scenario):
                name = entry.setup.name
                if not entry.few or due or scenario.name in entry.few:
                    by_name.setdefault(name, entry)
                    assigned[name].append(scenario)
                if not scenario.engine and (scenario.slug in asked or scenario.name in entry.grid):
                    for_the_grid[name].append(scenario)
        except BadInput as error:
            raise BadInput(f"scenario {scenario.name[:200]!r}: {error}") from None
    return [
        replace(entry, scenarios=tuple(assigned[name]), grid_scenarios=tuple(for_the_grid[name]))
        for name, entry in by_name.items()
    ]


def fits(entries: Sequence[MatrixEntry], scenario: Scenario) -> bool:
    try:
        return bool(_homes(entries, scenario))
    except BadInput:
        return False


def changed_entries(entries: Sequence[MatrixEntry], engine: EngineChanges) -> list[MatrixEntry]:
    """Those that can have its features. If none can, the first says why."""
    able = [entry for entry in entries if _can_change(entry.setup, engine)] or entries
    changed = [replace(entry, setup=changed_setup(entry.setup, engine)) for entry in able]
    if not engine.graphs:
        return changed
    return [replace(entry, graphs=(engine.graphs,), grid=()) for entry in changed]


def _can_change(setup: Setup, engine: EngineChanges) -> bool:
    try:
        return bool(changed_setup(setup, engine))
    except BadInput:
        return False


def _homes(entries: Sequence[MatrixEntry], scenario: Scenario) -> list[MatrixEntry]:
    if engine := scenario.engine:
        if engine.setup is not None:
            names = [entry.setup.name for entry in entries]
            if engine.setup not in names and any(n.startswith(f"{engine.setup}+") for n in names):
                raise BadInput(
                    f"it starts from the setup {engine.setup}, which --engine-arg or --model has "
                    "changed; leave those out, and put the changes into its `engine` table"
                )
            name = choose("setup", engine.setup, names)
            entries = [entry for entry in entries if entry.setup.name == name]
        entries = changed_entries(entries, engine)
    too_large = functools.cache(functools.partial(beyond_limits, scenario))
    reasons = [
        too_large(entry.setup.limits) or _lacking(entry.setup, scenario) for entry in entries
    ]
    if all(reasons):
        raise BadInput(f"no setup can run it. On {entries[0].setup.name}, {reasons[0]}")
    return [entry for entry, reason in zip(entries, reasons, strict=True) if not reason]


def _lacking(setup: Setup, scenario: Scenario) -> str | None:
    if scenario.least_ranks > setup.ranks.data:
        return f"it needs the option `data_parallel_size` to be at least {scenario.least_ranks}"
    if why := why_not_of_its_kind(scenario, setup):
        return why
    if scenario.drafts > setup.drafts:
        return f"it has {scenario.drafts} drafts, and `engine.drafts` is {setup.drafts}"
    padded = {q.drafts for step in scenario.steps for q in step.queries if q.placeholders}
    if padded and (padded != {setup.drafts} or DRAFTS_BY_BATCH in setup.speculation):
        return "vLLM pads a prompt with all of `engine.drafts`, and only if their number is fixed"
    if any(step.pauses for step in scenario.steps) and not setup.takes_pauses:
        return (
            "a sleep or a reload needs the option `enable_sleep_mode`, the scenario's own batches "
            "and a model that Transformers builds"
        )
    if setup.vllm_scheduler:
        preempts = any(step.preempted for step in scenario.steps)
        if preempts or scenario.steps[-1].kind not in ("decode", "speculative"):
            return "vLLM's scheduler runs those that end in a decode, with no preemption"
        if setup.verifies_adaptively:
            return "adaptive verification needs the scenario's own batches"
        return None
    if any(not setup.prefix_block or s.tokens % setup.prefix_block for s in scenario.shares):
        return (
            "a shared prefix needs the options `enable_prefix_caching` and a `block_size` "
            "that divides it, times the ranks that share out the cache"
        )
    return None
