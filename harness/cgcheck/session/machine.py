"""Gives each worker's session its GPUs, its share of their memory, and MPS where that helps."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from cgcheck.core.spec import EngineSpec
from cgcheck.planning.gpus import Gpu
from cgcheck.planning.machine import GPU_BYTES_AN_ENGINE, gpus_of_worker
from cgcheck.planning.plan import Plan
from cgcheck.process import mps
from cgcheck.process.engine_slot import EngineSlot
from cgcheck.process.gpu_room import GpuRoom
from cgcheck.process.messages import Scrutiny
from cgcheck.process.mps_slot import MpsSlot
from cgcheck.session.session import Rules, Session


class Machine(NamedTuple):
    launcher: Path
    gpus: tuple[Gpu, ...]
    hang_timeout: float
    engine_bytes: int = GPU_BYTES_AN_ENGINE
    rank_bytes: Callable[[EngineSpec], int] | None = None
    """If it is known what a rank of each engine takes, engines wait until their GPU has room."""
    uses_mps: bool = False
    scrutiny: Scrutiny = Scrutiny()

    def session(
        self,
        worker: int,
        rules: Rules,
        cancelled: Callable[[], bool] = bool,
        only_worker: bool = False,
        expects_crashes: bool = False,
    ) -> Session:
        """The `only_worker` shows its progress on the terminal.

        A session that `expects_crashes` keeps out of MPS, where they would stop other engines.
        """
        gpus = gpus_of_worker(self.gpus, self.engine_bytes, worker)
        free = {gpu.id: gpu.shared_bytes for gpu in self.gpus}
        room = GpuRoom(self.launcher, free, self.rank_bytes) if gpus and self.rank_bytes else None
        debug = self.scrutiny.debug
        scrutiny = Scrutiny(only_worker and not debug, debug, self.scrutiny.dump)
        arguments = self.launcher, gpus, self.hang_timeout, cancelled, scrutiny, room
        if expects_crashes or not self.uses_mps:
            return Session(EngineSlot(*arguments), rules)
        uuid = next(gpu.uuid for gpu in self.gpus if gpu.id == gpus[0])
        return Session(MpsSlot(*arguments, uuid, only_worker), rules)


def machine_of(plan: Plan) -> Machine:
    host, options = plan.host, plan.options
    shareable = bool(host.gpus) and mps.is_available() and not host.exclusive
    return Machine(
        Path(host.launcher),
        host.gpus,
        options.hang_timeout,
        plan.engine_bytes,
        plan.rank_bytes,
        shareable and not (options.no_mps or options.debug),
        Scrutiny(debug=options.debug, dump=bool(options.dump)),
    )
