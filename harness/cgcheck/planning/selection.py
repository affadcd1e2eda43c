"""Which part of the matrix a run is about."""

import re
from typing import Literal, get_args

from msgspec import Struct

from cgcheck.core.spec import Mode

Profile = Literal["gate", "nightly", "architectures"]
PROFILES: tuple[Profile, ...] = get_args(Profile)


class Shard(Struct, frozen=True, forbid_unknown_fields=True):
    id: int
    count: int
    engines: tuple[str, ...] = ()


class Changed(Struct, frozen=True, forbid_unknown_fields=True):
    """What `--changed` has made of vLLM's diff."""

    ref: str
    skipped: tuple[str, ...] = ()
    """Not those that ran, so that an engine which the diff has done away with is missed."""
    why: tuple[str, ...] = ()


class Selection(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """An empty field leaves nothing out."""

    backends: tuple[str, ...] = ()
    modes: tuple[Mode, ...] = ()
    engines: tuple[str, ...] = ()
    only: tuple[str, ...] = ()
    files: tuple[str, ...] = ()
    """The names of the user's scenario files."""
    scenarios: tuple[str, ...] = ()
    """The user's scenarios, which take the place of the matrix's own."""
    shard: Shard | None = None
    picked: bool = False
    """pytest's own options, such as -k, left cases out."""
    profile: Profile = "gate"
    model: str = ""
    """The user's own model, which takes the place of the matrix's."""
    engine_args: tuple[str, ...] = ()
    command: Literal["run", "diagnose", "watch"] = "run"
    """The others check a deployment in place of the matrix."""
    changed: Changed | None = None

    @property
    def has_own_models(self) -> bool:
        """They take the place of the matrix's."""
        return bool(self.model) or self.profile == "architectures"

    @property
    def changes_engines(self) -> bool:
        """The engines are not the matrix's own."""
        return self.has_own_models or bool(self.engine_args) or self.command != "run"

    def covers(self, backend: str, mode: Mode, case_id: str) -> bool:
        engine, scenario = case_id.strip().rpartition("/")[0], scenario_of(case_id)
        return (
            self.takes_engine(backend, engine)
            and _among(mode, self.modes)
            and _among(scenario, self.only)
            and _among(scenario, self.scenarios)
            and (not self.shard or _among(engine, self.shard.engines))
            and not (self.changed and engine in self.changed.skipped)
        )

    def takes_engine(self, backend: str, engine: str) -> bool:
        named = not self.engines or any(names_engine(name, engine) for name in self.engines)
        return named and _among(backend, self.backends)

    @property
    def narrows_backends(self) -> bool:
        """It leaves out some cases of the backends that it takes."""
        skipped = self.changed and self.changed.skipped
        return any((self.modes, self.engines, self.only, self.scenarios, self.picked, skipped))

    @property
    def is_part(self) -> bool:
        """It is one shard of several."""
        return bool(self.shard and self.shard.count > 1)

    def describe(self) -> str:
        """Empty for the whole gate."""
        parts = [", ".join(n) for n in (self.backends, self.modes, self.engines, self.only) if n]
        if self.profile != "gate":
            parts.insert(0, f"the {self.profile} profile")
        if self.model:
            parts.insert(0, f"the model {self.model}")
        if self.command != "run":
            parts.insert(0, f"a deployment, by `cgcheck {self.command}`")
        if self.engine_args:
            parts.append(", ".join(self.engine_args)[:200])
        if self.scenarios:
            parts.append(", ".join(self.files or self.scenarios)[:200])
        if self.changed and self.changed.skipped:
            parts.append(f"the engines that vLLM's changes since {self.changed.ref} can affect")
        if self.shard:
            parts.append(f"shard {self.shard.id} of {self.shard.count}")
        if self.picked:
            parts.append("cases picked with pytest's options")
        return "; ".join(parts)


def scenario_of(case_id: str) -> str:
    """The scenario's slug, without the `@mode` that ends the id of a case with a forced mode."""
    return case_id.strip().rpartition("/")[2].partition("@")[0]


def names_engine(name: str, engine: str) -> bool:
    """`llama`, `llama/FULL` and `TRITON_ATTN/llama/FULL` all name TRITON_ATTN/llama/FULL.

    A setup's name with a `+` at its end leaves out the setups that add to it.
    """
    parts = [*engine.lower().split("/"), *re.split("[/+]", engine.lower())]
    parts += [f"{part}+" for part in engine.lower().split("/")]
    return all(part.strip() in parts for part in name.lower().split("/"))


def _among(name: str, names: tuple[str, ...]) -> bool:
    return not names or name.lower() in (other.strip().lower() for other in names)
