"""The options of `docker run`."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from cgcheck.core.errors import BadInput
from cgcheck.diagnose.forms.containers import (
    Container,
    bind_mounts,
    read_env_file,
    stated_variables,
)

_SWITCH = re.compile(
    r"-[ditPq]+|--(rm|detach|interactive|tty|init|privileged|read-only|publish-all|quiet|replace"
    r"|no-healthcheck|oom-kill-disable|sig-proxy|disable-content-trust|use-api-socket)"
)
"""Every other option takes a value."""
_OPTION = re.compile(r"(?:(--[\w-]+)|-[ditPq]*(\w))=?(.*)", re.DOTALL)
_LONG = {"e": "--env", "v": "--volume"}


def read_docker_run(
    words: Sequence[str], outside: Mapping[str, str]
) -> tuple[Container, Sequence[str]]:
    """`words` follow `run`. Gives the container, and the words up to its command."""
    stated: defaultdict[str, list[str]] = defaultdict(list)
    place = 0
    while place < len(words) and (option := _OPTION.fullmatch(words[place])):
        place += 1
        if not _SWITCH.fullmatch(option[0]):
            apart = not (option[3] or option[0].endswith("="))
            value = "".join(words[place : place + 1]) if apart else option[3]
            stated[option[1] or _LONG.get(option[2], "")].append(value)
            place += apart
    if place >= len(words):
        raise BadInput("this `docker run` names no image")
    env = {k: v for file in stated["--env-file"] for k, v in read_env_file(Path(file)).items()}
    env |= stated_variables(stated["--env"], outside)
    volumes = [_volume(each) for each in stated["--volume"]] + list(map(_mount, stated["--mount"]))
    program = list(filter(None, stated["--entrypoint"][-1:]))
    container = Container(
        words[place], program, words[place + 1 :], env, bind_mounts(volumes, Path())
    )
    return container, words[: place + 1]


def _volume(text: str) -> tuple[str, str]:
    source, target, *_ = *text.split(":"), ""
    return source, target


def _mount(text: str) -> tuple[str, str]:
    keys = stated_variables(text.split(","), {})
    target = keys.get("target") or keys.get("dst") or keys.get("destination", "")
    return keys.get("source") or keys.get("src", ""), target
