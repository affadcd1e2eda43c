"""The pairs that have run on this kind of machine, kept from one exploration to the next."""

import contextlib
import itertools
import re
from collections import defaultdict
from collections.abc import Iterable

import filelock
import msgspec
from msgspec import Struct

from cgcheck.core.caches import cache_folder
from cgcheck.core.errors import BadInput
from cgcheck.core.files import write_atomically
from cgcheck.core.survey import Environment
from cgcheck.explore.pairs import Pair, Refusals


class Refusal(Struct, frozen=True, order=True):
    base: str
    added: tuple[str, ...]
    why: str


class Entry(Struct):
    """What one exploration was the first to learn."""

    seed: int
    ran: set[Pair] = set()
    refusals: set[Refusal] = set()
    asked_about: set[str] = set()
    """The bases about whose features vLLM's config was asked."""


class Record:
    def __init__(self, environment: Environment) -> None:
        name = re.sub(r"[^\w.+]+", "-", f"{environment.device} {environment.vllm}").lower()
        self.file = cache_folder() / "pairs" / f"{name}.json"
        self.entries = self._read()

    def before(self, seed: int) -> list[Entry]:
        """What was known when that seed first ran, so that it repeats its search."""
        return list(itertools.takewhile(lambda entry: entry.seed != seed, self.entries))

    def add(
        self, seed: int, ran: set[Pair], refusals: set[Refusal], asked_about: Iterable[str] = ()
    ) -> None:
        """Other explorations may have added theirs since. Without room, only this one knows."""
        with contextlib.ExitStack() as lock:
            with contextlib.suppress(OSError):
                lock.enter_context(filelock.FileLock(self.file.with_suffix(".lock")))
                self.entries = self._read()
            if not self.entries or self.entries[-1].seed != seed:
                self.entries.append(Entry(seed))
            self.entries[-1].ran |= ran - pairs_in(self.entries)
            self.entries[-1].refusals |= refusals.difference(*(e.refusals for e in self.entries))
            self.entries[-1].asked_about |= set(asked_about)
            with contextlib.suppress(BadInput):
                write_atomically(self.file, msgspec.json.encode(self.entries, order="sorted"))

    def _read(self) -> list[Entry]:
        """A record that is lost or damaged only costs some rounds."""
        try:
            return msgspec.json.decode(self.file.read_bytes(), type=list[Entry])
        except (OSError, msgspec.DecodeError):
            return []


def pairs_in(entries: Iterable[Entry]) -> set[Pair]:
    return {pair for entry in entries for pair in entry.ran}


def refusals_in(entries: Iterable[Entry]) -> Refusals:
    by_base = defaultdict(set)
    for entry in entries:
        for refusal in entry.refusals:
            by_base[refusal.base].add(frozenset(refusal.added))
    return dict(by_base)
