"""Finds vLLM among the words of one command."""

import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import PurePath

from cgcheck.core.secrets import hidden_words
from cgcheck.diagnose.forms.containers import Container, read_container
from cgcheck.diagnose.forms.docker import read_docker_run
from cgcheck.diagnose.forms.words import ASSIGNMENT
from cgcheck.diagnose.line import Line, changed

ReadScript = Callable[[str, Mapping[str, str]], Line[str] | None]
_SERVES = re.compile(
    r"vllm serve |-m vllm\.entrypoints\.(cli\.main serve|[\w.]*api_server[\w.]*) ", re.ASCII
)
_RUNS_A_CONTAINER = re.compile(r"(docker|podman|nerdctl) (container )?run ")
_RUNS_A_SCRIPT = re.compile(r"(ba|da|z)?sh (-\w+ (pipefail )?)*?-[a-z]*c[a-z]* ")
_ONLY_MENTIONS = ("echo", "printf", "grep", "pgrep", "pkill")
_LONGEST_START = 6


def read_command(
    words: Sequence[str], variables: Mapping[str, str], read_script: ReadScript
) -> Line[list[str]] | None:
    """Whatever stands before the program, such as `sudo` or `numactl`, is kept as it is."""
    if not words or words[0] in _ONLY_MENTIONS:
        return None
    for place, word in enumerate(words):
        start = " ".join([PurePath(word).name, *words[place + 1 : place + _LONGEST_START], ""])
        for program in (_SERVES, _RUNS_A_CONTAINER, _RUNS_A_SCRIPT):
            if found := program.match(start):
                end = place + found[0].count(" ")
                return _after(program, words[:end], words[end:], variables, read_script)
    return None


def _after(
    program: re.Pattern[str],
    head: Sequence[str],
    rest: Sequence[str],
    variables: Mapping[str, str],
    read_script: ReadScript,
) -> Line[list[str]] | None:
    shown, line = hidden_words(head), None
    variables = {**variables, **_assigned(head)}
    if program is _SERVES:
        arguments = hidden_words(rest)
        line = Line(tuple(arguments), lambda changes: changed(arguments, changes))
    elif program is _RUNS_A_CONTAINER:
        container, options = read_docker_run(rest, variables)
        line, shown = in_a_container(container, read_script), shown + hidden_words(options)
        line = line and line.shown_as(lambda new: new[len(container.entrypoint) :])
    elif rest and (script := read_script(rest[0], variables)):
        line = script.shown_as(lambda text: [text, *hidden_words(rest[1:])])
    if not line:
        return None
    own = {} if program is _RUNS_A_CONTAINER else _assigned(shown)
    return line.under(own).shown_as(lambda new: [*shown, *new])


def in_a_container(container: Container, read_script: ReadScript) -> Line[list[str]] | None:
    return read_container(container, lambda words: read_command(words, container.env, read_script))


def _assigned(words: Sequence[str]) -> dict[str, str]:
    return {found[1]: found[2] for found in map(ASSIGNMENT.fullmatch, words) if found}
