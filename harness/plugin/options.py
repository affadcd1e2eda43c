"""The options of `pytest` and `cgcheck run`, and the request that they add up to."""

import argparse
import os
from pathlib import Path

import pytest
from msgspec import Struct
from msgspec.structs import replace

from harness.arguments import add_repeated, add_shared_options
from harness.engine_args import read_engine_args
from harness.errors import BadInput, choose
from harness.matrix_file import CASES
from harness.own_model import OwnModel, read_model
from harness.plugin.order import Durations, read_durations
from harness.results.known import Known, read_known
from harness.scenario import OwnEngine, Scenario, short_form, slug_of
from harness.scenario_file import read_scenarios
from harness.selection import PROFILES, Selection, Shard
from harness.spec import MODES


class Request(Struct, frozen=True):
    """What the user asked for, with every file read, so that a worker needs none of them."""

    selection: Selection
    scenarios: tuple[Scenario, ...]
    known: tuple[Known, ...]
    strict: bool
    emulate: bool
    require_gpu: bool
    hang_timeout: float
    model: OwnModel | None = None
    engine: OwnEngine = OwnEngine()
    durations: Durations = {}


def add_options(parser: pytest.Parser) -> None:
    add = parser.getgroup("cgcheck", "cgcheck (pytest's --strict also fails hazards)").addoption
    add_shared_options(add)
    add_repeated(add, "--batch", "SPEC", "run these comma-separated steps, such as 3q1s200,2q1s201")
    add_repeated(add, "--scenarios", "FILE", "run the scenarios of this TOML file")
    add("--results", default="results/latest", metavar="DIR", help="default: results/latest")
    add("--shard-id", type=int, metavar="N", help="run this shard, counted from 0")
    add("--num-shards", type=int, metavar="N", help="split the engines into this many shards")
    add("--cgcheck-run", action="store_true", help=argparse.SUPPRESS)


def read_request(config: pytest.Config) -> Request:
    return request_of(config.option, _strict(config), results_folder(config))


def request_of(options: argparse.Namespace, strict: bool, results: Path) -> Request:
    if options.require_gpu and options.emulate:
        raise BadInput("--require-gpu and --emulate exclude each other")
    if not 0 < options.hang_timeout <= 86400:
        raise BadInput("--hang-timeout must be above 0 and at most 86400 seconds")
    _check_writable(results)
    if options.trust_remote_code and options.model is None:
        raise BadInput("--trust-remote-code needs --model")
    scenarios, engine = _scenarios(options), read_engine_args(options.engine_arg)
    model = None if options.model is None else read_model(options.model, options.trust_remote_code)
    modes = {choose("mode", mode, MODES) for mode in options.mode}
    selection = Selection(
        backends=tuple(options.backend),
        modes=tuple(mode for mode in MODES if mode in modes),
        engines=tuple(sorted({name.strip() for name in options.engine})),
        only=tuple(sorted(set(map(slug_of, options.only)))),
        files=tuple(Path(file).name for file in options.scenarios),
        scenarios=tuple(scenario.slug for scenario in scenarios),
        shard=_shard(options),
        profile=choose("profile", options.profile, PROFILES),
        model=model.name if model else "",
        engine_args=tuple(sorted(argument.strip() for argument in options.engine_arg)),
    )
    known = read_known(Path(options.known_failures or CASES / "known-failures.toml").expanduser())
    flags = strict, options.emulate, options.require_gpu
    return Request(
        selection, scenarios, known, *flags, options.hang_timeout, model, engine, read_durations()
    )


def results_folder(config: pytest.Config) -> Path:
    return config.invocation_params.dir / Path(config.option.results).expanduser()


def _strict(config: pytest.Config) -> bool:
    """The option is pytest's own. Since version 9 it sets the ini value of that name."""
    if pytest.version_tuple[0] == 8:
        return bool(config.getoption("strict"))
    return bool(config.getini("strict"))


def _scenarios(options: argparse.Namespace) -> tuple[Scenario, ...]:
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


def _check_writable(folder: Path) -> None:
    nearest = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        raise BadInput(f"--results {folder}: {nearest} is not a folder that can be written to")
