"""A child's end of the connection. It keeps saying that it is alive while it compiles."""

import contextlib
import os
import re
import sys
import threading
import time
import traceback
from multiprocessing.connection import Connection
from typing import Any, ClassVar, TypeVar

from cgcheck.core.step import StepId
from cgcheck.process.compiling import is_compiling
from cgcheck.process.messages import PHASE_MARK, Activity, Gather, Phase, Pulse, Rank, Waiting

_COLLECTIVES = re.compile(r"/(torch|vllm)/distributed/")
_T = TypeVar("_T")
_SECONDS_BETWEEN_LOOKS = 0.5
_LOOKS_BEFORE_NOTICE = 6
_SECONDS_OF_SILENCE = 5


class Channel:
    progress: ClassVar[int] = 0
    """Counts the parts of slow work: a step's reruns, and an interpreted kernel's programs."""

    def __init__(
        self, connection: Connection, notices: int, name: str, rank: Rank, talks: bool = False
    ) -> None:
        """One that `talks` tells the user what it does, while a start or a scenario takes long."""
        self.rank, self._talks = rank, talks
        self._doing, self._heard = "", time.monotonic()
        self._connection = connection
        self._notices = notices
        self._name = name
        self._lock = threading.Lock()
        threading.Thread(target=self._pulse, args=[threading.get_ident()], daemon=True).start()

    def send(self, message: object) -> None:
        with self._lock:
            self._connection.send(message)

    def receive(self) -> Any:
        self._doing = ""
        message = self._connection.recv()
        self._heard = time.monotonic()
        return message

    def gather(self, topic: str, value: _T) -> list[_T]:
        """The value of each rank. All of them must ask, and in the same order."""
        if self.rank.count == 1:
            return [value]
        self.send(Gather(topic, value))
        return list(self.receive())

    def on_any_rank(self, topic: str, flag: object) -> bool:
        return any(self.gather(topic, bool(flag)))

    def enter(self, activity: Activity, during: str, at: StepId | None = None) -> None:
        self._doing = during
        os.write(1, f"{PHASE_MARK}{during}\n".encode())
        self.send(Phase(activity, during, at))

    def notify(self, text: str) -> None:
        """Shows a line on the user's terminal."""
        self._heard = time.monotonic()
        if self.rank.number:
            return
        with contextlib.suppress(OSError):
            os.write(self._notices, f"[{self._name}] {text}\n".encode())

    def _pulse(self, main_thread: int) -> None:
        progress = looks_compiling = 0
        waited = False
        while True:
            time.sleep(_SECONDS_BETWEEN_LOOKS)
            stack = traceback.walk_stack(sys._current_frames()[main_thread])
            frames = [(frame.f_code.co_filename, frame.f_code.co_name) for frame, _ in stack]
            files, compiling = [file for file, _ in frames], is_compiling(frames)
            looks_compiling += compiling
            if compiling and looks_compiling == _LOOKS_BEFORE_NOTICE:
                self.notify("compiling kernels; the first run on a machine can take minutes")
            if self._talks and self._doing and time.monotonic() - self._heard > _SECONDS_OF_SILENCE:
                self.notify(self._doing)
            if waited != (self.rank.count > 1 and any(map(_COLLECTIVES.search, files))):
                self.send(Waiting(waited := not waited))
            if compiling or progress != Channel.progress:
                progress = Channel.progress
                self.send(Pulse(compiling))
