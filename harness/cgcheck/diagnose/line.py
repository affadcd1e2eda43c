"""The user's command line: what `vllm serve` gets of it, and the same line with one change."""

import json
import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from cgcheck.core.errors import BadInput
from cgcheck.core.secrets import hidden_words, shell_word
from cgcheck.core.text import printable

_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=.*", re.ASCII | re.DOTALL)
_SHORT = {"compilation_config": "-cc", "speculative_config": "-sc", "attention_config": "-ac"}


class Line(NamedTuple):
    variables: Mapping[str, str]
    """Those that are set in front of the command."""
    program: tuple[str, ...]
    arguments: tuple[str, ...]

    @property
    def text(self) -> str:
        variables = [f"{name}={shell_word(value)}" for name, value in self.variables.items()]
        return printable(" ".join([*variables, *map(shell_word, self.program + self.arguments)]))

    def changed(self, changes: Mapping[str, Any]) -> "Line":
        """By name, each engine argument's whole new value. None only takes it away."""
        arguments = list(self.arguments)
        for name, value in changes.items():
            arguments = [*_without(arguments, name), *spelt(name, value)]
        return self._replace(arguments=tuple(arguments))


def read_line(words: Sequence[str]) -> Line:
    """Its secrets become placeholders."""
    words = list(words[words[:1] == ["--"] :])
    if len(words) == 1:  # A line in quotes, perhaps pasted from a script.
        try:
            words = shlex.split(re.sub(r"\\\r?\n", " ", words[0]))
        except ValueError as error:
            raise BadInput(f"the serve line cannot be read: {error}") from None
    words, variables = hidden_words(words), {}
    del words[: words[:1] == ["env"]]
    while words and _ASSIGNMENT.fullmatch(words[0]):
        name, _, variables[name] = words.pop(0).partition("=")
    if len(words) < 2 or (Path(words[0]).name, words[1]) != ("vllm", "serve"):
        raise BadInput("give the deployment's own line: `cgcheck diagnose -- vllm serve MODEL ...`")
    return Line(variables, tuple(words[:2]), tuple(words[2:]))


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def spelt(name: str, value: Any) -> list[str]:
    if value is None or value is True:
        return [flag(name)] if value else []
    if value is False:
        return [flag(f"no_{name}")]
    return [
        flag(name),
        value if isinstance(value, str) else json.dumps(value, separators=(",", ":")),
    ]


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
