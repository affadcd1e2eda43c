"""Checks the options of a run or an exploration, and reads the files that they name."""

import argparse
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from cgcheck.core.engine_changes import EngineChanges
from cgcheck.core.errors import BadInput, choose
from cgcheck.core.known import KnownBug
from cgcheck.core.secrets import hidden
from cgcheck.core.spec import MODES
from cgcheck.core.user_model import UserModel
from cgcheck.planning.engine_args import read_engine_args
from cgcheck.planning.selection import PROFILES, Selection, Shard
from cgcheck.planning.user_model import read_model
from cgcheck.scenarios.file import read_scenarios
from cgcheck.scenarios.scenario import Scenario, short_form, slug_meant_by


class RunOptions(Struct, frozen=True):
    """What the user asked for, with every file read, so that a worker needs none of them."""

    selection: Selection
    scenarios: tuple[Scenario, ...]
    known: tuple[KnownBug, ...]
    strict: bool
    emulate: bool
    require_gpu: bool
    hang_timeout: float
    model: UserModel | None = None
    engine: EngineChanges = EngineChanges()
    debug: bool = False
    dump: str = ""
    results: str = ""
    """As the user has spelt it."""
    since: str | None = None
    """The REF of `--changed`, which may be empty."""
    known_files: tuple[str, ...] = ()
    """The user's own."""
    built_in: bool = True
    """cgcheck's own records are among `known`."""
    no_mps: bool = False
    resumed: tuple[str, ...] = ()
    """The engines that `--resume` has verdicts for."""


def read_options(options: argparse.Namespace, strict: bool) -> RunOptions:
    """All but the known bugs, which `with_known_bugs` adds."""
    if options.require_gpu and options.emulate:
        raise BadInput("--require-gpu and --emulate exclude each other")
    check_hang_timeout(options.hang_timeout)
    if options.trust_remote_code and not options.model:
        raise BadInput("--trust-remote-code needs --model")
    if len(models := dict.fromkeys(name.strip() for name in options.model)) > 1:
        raise BadInput(f"--model names {' and '.join(models)}, and a run checks one model")
    engine_args = hidden([argument.strip() for argument in options.engine_arg])
    scenarios, engine = read_own_scenarios(options), read_engine_args(engine_args)
    model = read_model(options.model[0], options.trust_remote_code) if models else None
    modes = {choose("mode", mode, MODES) for mode in options.mode}
    selection = Selection(
        backends=tuple(options.backend),
        modes=tuple(mode for mode in MODES if mode in modes),
        engines=tuple(sorted({name.strip() for name in options.engine})),
        only=tuple(sorted(set(map(slug_meant_by, options.only)))),
        files=tuple(Path(file).name for file in options.scenarios),
        scenarios=tuple(scenario.slug for scenario in scenarios),
        shard=_shard(options),
        profile=choose("profile", options.profile, PROFILES),
        model=model.name if model else "",
        engine_args=tuple(sorted(engine_args)),
    )
    flags = strict, options.emulate, options.require_gpu
    watching = options.debug_engine, _dump_folder(options.dump), str(options.results)
    if options.changed is not None and selection.shard:
        raise BadInput("--changed may leave too few engines for shards; run it without them")
    return RunOptions(
        selection,
        scenarios,
        (),
        *flags,
        options.hang_timeout,
        model,
        engine,
        *watching,
        options.changed,
        no_mps=options.no_mps,
    )


def _dump_folder(given: str | None) -> str:
    if given is None:
        return ""
    folder = Path(given).expanduser().absolute()
    if not given.strip() or any(path.is_file() for path in (folder, *folder.parents)):
        raise BadInput(f"--dump {given!r} cannot be a folder")
    return str(folder)


def check_hang_timeout(seconds: float) -> None:
    if not 0 < seconds <= 86400:
        raise BadInput("--hang-timeout must be above 0 and at most 86400 seconds")


def read_own_scenarios(options: argparse.Namespace) -> tuple[Scenario, ...]:
    found = [("--batch", short_form(None, spec.split(","))) for spec in options.batch]
    for file in options.scenarios:
        path = Path(file).expanduser()
        found += [(file, replace(each, file=str(path))) for each in read_scenarios(path)]
    by_slug: dict[str, Scenario] = {}
    for source, scenario in found:
        first = by_slug.setdefault(scenario.slug, scenario)
        if replace(scenario, name=first.name, about=first.about, file=first.file) != first:
            raise BadInput(
                f"{source}: the scenarios {first.name!r} and {scenario.name!r} would share the id "
                f"{scenario.slug}; rename one"
            )
    return tuple(by_slug.values())


def _shard(options: argparse.Namespace) -> Shard | None:
    number, count = options.shard_id, options.num_shards
    if number is None and count is None:
        return None
    if number is None or count is None:
        raise BadInput("--shard-id and --num-shards go together")
    if not 0 <= number < count:
        raise BadInput(f"--shard-id is {number}, and must be from 0 to below --num-shards, {count}")
    return Shard(number, count)
