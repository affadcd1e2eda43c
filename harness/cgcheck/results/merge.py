"""Joins the shards of one run."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from cgcheck.core.errors import BadInput
from cgcheck.core.spec import GraphSupport
from cgcheck.results.folder import claimed
from cgcheck.results.run import Run, read_run, result_file
from cgcheck.results.unchecked import why_unchecked


def merge_folders(parts: Sequence[Path], target: Path) -> Run:
    runs = [(str(part), read_run(part)) for part in parts]
    run = merge(runs)
    files = list(map(result_file, parts))
    with claimed(target, inputs=files) as merged:
        merged.replace_run(run)
        for file, (_, part) in zip(files, runs, strict=True):
            merged.add_files_of(file, part)
    return run


def merge(parts: Sequence[tuple[str, Run]]) -> Run:
    """`parts` are runs with the names that errors call them by."""
    _check_shards(parts)
    first_name, first = parts[0]
    for name, run in parts[1:]:
        if changes := first.environment.changes_to(run.environment):
            raise BadInput(f"{first_name} and {name} differ in environment: {'; '.join(changes)}")
        if _options(run) != _options(first):
            raise BadInput(f"{first_name} and {name} were run with different options")
    cases = [case for _, run in parts for case in run.cases]
    for key, count in Counter(case.key for case in cases).items():
        if count > 1:
            raise BadInput(f"the case {key} is in {count} parts, so they are not of one matrix")
    picked = any(run.selection.picked for _, run in parts)
    declared: dict[str, tuple[GraphSupport, ...]] = {}
    for name, levels in (each for _, run in parts for each in run.declared.items()):
        declared[name] = tuple(dict.fromkeys([*declared.get(name, ()), *levels]))
    whole = replace(
        first,
        incomplete="; ".join(f"{name}: {run.incomplete}" for name, run in parts if run.incomplete),
        selection=replace(first.selection, shard=None, picked=picked),
        # Shards of the profile `architectures` each know only their own classes.
        declared=declared,
        backends_not_run={n: why for n, why in first.backends_not_run.items() if n not in declared},
        architectures_not_run={k: v for _, r in parts for k, v in r.architectures_not_run.items()},
        resumed=tuple(name for _, run in parts for name in run.resumed),
        engines=[engine for _, run in parts for engine in run.engines],
        cases=cases,
    )
    return replace(whole, incomplete=whole.incomplete or why_unchecked(whole))


def _options(run: Run) -> object:
    return replace(run.selection, shard=None, picked=False), run.strict


def _check_shards(parts: Sequence[tuple[str, Run]]) -> None:
    names: dict[int, str] = {}
    count = 0
    for name, run in parts:
        if not (shard := run.selection.shard):
            raise BadInput(f"{name} is not a shard: it was run without --num-shards")
        if names and shard.count != count:
            raise BadInput(f"{name} is one of {shard.count} shards, and {parts[0][0]} of {count}")
        if not 0 <= shard.id < shard.count:
            raise BadInput(f"{name} calls itself shard {shard.id} of {shard.count}")
        if shard.id in names:
            raise BadInput(f"shard {shard.id} is repeated: {names[shard.id]} and {name}")
        names[shard.id], count = name, shard.count
    if len(names) < count:
        missing = next(number for number in range(count) if number not in names)
        raise BadInput(f"shard {missing} of {count} is missing; {len(names)} were given")
