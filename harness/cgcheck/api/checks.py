"""Runs single cases, and keeps their engines for the next."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from typing import Any, Self, get_args

from cgcheck.api.result import Result, result_of
from cgcheck.api.single_cases import SingleCases
from cgcheck.core.errors import BadInput, choose
from cgcheck.core.spec import GraphConfig
from cgcheck.planning.options import check_hang_timeout
from cgcheck.scenarios.file import scenario_of
from cgcheck.session.session import Session


class Checker:
    """Starts vLLM at its first check. Use it in a `with` block, or call `close`.

    Without a GPU it emulates, unless `require_gpu` is set. It keeps the `engines` that were used
    last, each of which takes about 4 GiB of GPU memory. It is not for several threads.
    """

    def __init__(
        self,
        *,
        emulate: bool = False,
        require_gpu: bool = False,
        hang_timeout: float = 120,
        engines: int = 3,
    ) -> None:
        check_hang_timeout(hang_timeout)
        if engines < 1:
            raise BadInput("a Checker needs at least one engine")
        self._cases = SingleCases(emulate, require_gpu)
        self._most = 1 if self._cases.one_at_a_time else engines
        self._hang_timeout = hang_timeout
        self._sessions: dict[bytes, Session] = {}

    def check(
        self,
        backend: str,
        steps: str | Sequence[str | Mapping[str, str]],
        *,
        requests: Mapping[str, Any] | None = None,
        graphs: str = "FULL_AND_PIECEWISE",
        setup: str | None = None,
        model: str | os.PathLike[str] | None = None,
        engine_args: Mapping[str, Any] | None = None,
        strict: bool = False,
    ) -> Result:
        """Runs `steps` on `backend` with every check, and raises `BadInput` for a wrong argument.

        `steps` and `requests` are those of a scenario file, or `steps` is one string as for
        `--batch`. `graphs` is vLLM's `cudagraph_mode`. `model` is a folder or a name on the Hub,
        whose config is shrunk. `setup` names one of the matrix, by default the first that takes
        the backend and the steps. `engine_args` are as for `--engine-arg`. With `strict`, hazards
        fail. No known failure is excused.
        """
        scenario = scenario_of(steps.split(",") if isinstance(steps, str) else steps, requests)
        mode: GraphConfig = choose("cudagraph_mode", graphs, get_args(GraphConfig))
        config = None if model is None else os.fspath(model)
        planned = self._cases.plan(backend, scenario, mode, setup, config, engine_args or {})
        session = self._session(self._cases.key_of(planned.engine))
        session.rules = session.rules._replace(strict=strict)
        played = session.play(planned)
        return result_of(played.case, played.log)

    def close(self) -> None:
        """Ends all engines. A later check starts anew."""
        with contextlib.closing(self._cases):
            while self._sessions:
                self._sessions.popitem()[1].close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _session(self, key: bytes) -> Session:
        session = self._sessions.pop(key, None) or self._cases.new_session(self._hang_timeout)
        if len(self._sessions) == self._most:
            self._sessions.pop(next(iter(self._sessions))).close()
        self._sessions[key] = session
        return session
