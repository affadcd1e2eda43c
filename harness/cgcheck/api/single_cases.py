"""Plans one case at a time, for a caller who names its backend and its steps."""

import contextlib
import functools
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from cgcheck.core.errors import BadInput, choose
from cgcheck.core.spec import EngineSpec, GraphConfig, least_support
from cgcheck.planning.assignment import assign_scenarios
from cgcheck.planning.cases import backend_names
from cgcheck.planning.engine_args import read_engine_args
from cgcheck.planning.host import (
    Host,
    host_matrix,
    launch_vllm,
    surveyed,
    usable_gpus,
)
from cgcheck.planning.matrix import Matrix
from cgcheck.planning.options import RunOptions
from cgcheck.planning.planned_case import PlannedCase
from cgcheck.planning.promised_mode import why_unsupported
from cgcheck.planning.selection import Selection, names_engine
from cgcheck.planning.shrinking import shrunk_models
from cgcheck.planning.user_model import read_model
from cgcheck.scenarios.placement import last_batches
from cgcheck.scenarios.scenario import Scenario
from cgcheck.session.machine import Machine
from cgcheck.session.session import Rules, Session


class SingleCases:
    def __init__(self, emulate: bool, require_gpu: bool) -> None:
        self._gpus = usable_gpus(emulate, require_gpu)
        self._open = contextlib.ExitStack()
        self._hosts: dict[object, tuple[Host, Matrix]] = {}

    def plan(
        self,
        backend: str,
        scenario: Scenario,
        graphs: GraphConfig,
        setup: str | None,
        model: str | None,
        engine_args: Mapping[str, Any],
    ) -> PlannedCase:
        try:
            arguments = tuple(sorted(f"{k}={json.dumps(v)}" for k, v in engine_args.items()))
        except TypeError as error:
            raise BadInput(f"engine_args: {error}") from None
        if (key := (backend.strip().upper(), model, arguments)) not in self._hosts:
            self._hosts[key] = self._surveyed(*key)
        host, matrix = self._hosts[key]
        (name,) = backend_names([backend], host.survey)
        (found,) = (each for each in host.survey.backends if each.name == name)
        offers = {offer.setup: offer for offer in found.accepted}
        accepted = (entry for entry in matrix.entries if entry.setup.name in offers)
        entries = [entry for entry in accepted if entry.takes(name, found.from_plugin)]
        if setup is not None:
            named = [entry for entry in entries if names_engine(setup, entry.setup.name)]
            if not named:
                choose(f"setup of {name}", setup, (entry.setup.name for entry in entries))
            entries = named
        if not entries:
            raise BadInput(f"no setup takes the backend {name}; name a `model`")
        entry = next(
            e for e in assign_scenarios(entries, [scenario], [scenario.slug]) if e.scenarios
        )
        offer, graphs = offers[entry.setup.name], read_engine_args(arguments).graphs or graphs
        engine = host.survey.engine(name, entry.setup, graphs)
        claim = least_support(offer.graph_support, entry.setup.most_support)
        last = last_batches(scenario, entry.setup.ranks.data)
        return PlannedCase(engine, scenario, why_unsupported(engine, claim, last))

    @property
    def one_at_a_time(self) -> bool:
        return any(gpu.exclusive for gpu in self._gpus)

    def new_session(self, hang_timeout: float) -> Session:
        """The workers of pytest-xdist spread over the GPUs."""
        worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
        machine = Machine(self._launcher, self._gpus, hang_timeout)
        return machine.session(worker, Rules(explains=True))

    @staticmethod
    def key_of(engine: EngineSpec) -> bytes:
        """Two models may have one name, and then one engine id."""
        return msgspec.json.encode(engine)

    def close(self) -> None:
        vars(self).pop("_launcher", None)
        self._hosts.clear()
        self._open.close()

    @functools.cached_property
    def _launcher(self) -> Path:
        return self._open.enter_context(launch_vllm(emulated=not self._gpus))

    def _surveyed(
        self, backend: str, model: str | None, arguments: tuple[str, ...]
    ) -> tuple[Host, Matrix]:
        own, engine = read_model(model, False) if model else None, read_engine_args(arguments)
        name = own.name if own else ""
        selection = Selection((backend,), profile="nightly", model=name, engine_args=arguments)
        options = RunOptions(selection, (), (), False, not self._gpus, False, 1, own, engine)
        shrunk = shrunk_models(options, self._launcher, self._gpus)
        matrix = host_matrix(options, self._gpus, shrunk)
        setups = tuple(entry.setup for entry in matrix.entries)
        survey = surveyed(options, self._launcher, self._gpus, setups)
        return Host(str(self._launcher), self._gpus, survey, shrunk), matrix
