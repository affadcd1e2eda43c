"""The user's serve line: what vLLM gets of it, and the same line with one change."""

import dataclasses
import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, TypeVar

from cgcheck.core.deployment import Gap
from cgcheck.core.errors import BadInput

Changes = Mapping[str, Any]
"""By name, each engine argument's whole new value. None only takes it away."""
_Form = TypeVar("_Form")
_Other = TypeVar("_Other")
_SHORT = {"compilation_config": "-cc", "speculative_config": "-sc", "attention_config": "-ac"}


@dataclasses.dataclass(frozen=True)
class Line(Generic[_Form]):
    """Its secrets are placeholders."""

    arguments: tuple[str, ...]
    """Those of `vllm serve`."""
    show: Callable[[Changes], _Form] = dataclasses.field(compare=False)
    """Gives it back in the form in which it came, as text or as the words of a command."""
    variables: Mapping[str, str] = dataclasses.field(default_factory=dict)
    mounts: Mapping[str, str] | None = None
    """If it runs in a container, for each of its paths the one on this machine."""
    gaps: tuple[Gap, ...] = ()
    """What it refers to, and cannot be read from here."""
    offline: bool = False
    """It is for vLLM's `LLM`, whose defaults are not the server's."""

    def local_arguments(self, changes: Changes) -> tuple[str, ...]:
        return tuple(changed([moved(word, self.mounts or {}) for word in self.arguments], changes))

    def with_changes(self, changes: Changes) -> _Form:
        inside = {here: there for there, here in (self.mounts or {}).items()}
        return self.show(json.loads(moved(json.dumps(changes), inside)))

    def shown_as(self, wrap: Callable[[_Form], _Other]) -> "Line[_Other]":
        """As a part of a larger form."""
        outer: Any = self
        line: Line[_Other] = dataclasses.replace(outer, show=lambda new: wrap(self.show(new)))
        return line

    def under(self, variables: Mapping[str, str], gaps: Sequence[Gap] = ()) -> "Line[_Form]":
        """Its own variables win."""
        merged = {**variables, **self.variables}
        return dataclasses.replace(self, variables=merged, gaps=(*gaps, *self.gaps))


def only_one(found: Mapping[str, Line[str]], kind: str) -> Line[str] | None:
    """`found` has them by their places. Copies of one line count once."""
    first = next(iter(found.values()), None)
    if any(line != first for line in found.values()):
        places = ", ".join(list(found)[:5])
        raise BadInput(f"{len(found)} different {kind} start vLLM ({places}); give only one")
    return first


def moved(text: str, paths: Mapping[str, str]) -> str:
    if not paths:
        return text
    any_of = "|".join(map(re.escape, sorted(paths, key=len, reverse=True)))
    return re.sub(rf"(?<![\w./-])({any_of})(?![\w.-])", lambda found: paths[found[1]], text)


def changed(arguments: Sequence[str], changes: Changes) -> list[str]:
    for name, value in changes.items():
        arguments = [*_without(arguments, name), *spelt(name, value)]
    return list(arguments)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def spelt(name: str, value: Any) -> list[str]:
    if value is None or value is True:
        return [flag(name)] if value else []
    if value is False:
        return [flag(f"no_{name}")]
    values = value if isinstance(value, list) else [value]
    words = (v if isinstance(v, str) else json.dumps(v, separators=(",", ":")) for v in values)
    return [flag(name), *words] if values else []


def _without(arguments: Sequence[str], name: str) -> list[str]:
    """In any of vLLM's spellings, which include `--a_b=c` and `--a-b.key value`."""
    spellings = flag(name), flag(f"no_{name}"), _SHORT.get(name)
    kept, has_a_value = [], False
    for argument in arguments:
        if has_a_value and not re.match(r"--?[A-Za-z]", argument):
            has_a_value = False
            continue
        is_it = re.split("[.=]", argument)[0].replace("_", "-") in spellings
        has_a_value = is_it and "=" not in argument
        kept += [] if is_it else [argument]
    return kept
