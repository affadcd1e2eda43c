"""What Docker, Compose and Kubernetes have in common: an image with a command."""

import dataclasses
import io
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import dotenv

from cgcheck.core.deployment import Gap
from cgcheck.core.files import read_text
from cgcheck.core.secrets import hidden
from cgcheck.diagnose.line import Line, moved

_IMAGE_OF_VLLM = re.compile(r"vllm(?!.*router)")
_ITS_ENTRYPOINT = ("vllm", "serve")
_OF_THE_CONTAINER = re.compile(r"\w*PATH|LD_\w+|PYTHON\w+|\w+_VISIBLE_DEVICES|\w+_IFNAME")


class Container(NamedTuple):
    image: str
    entrypoint: Sequence[str]
    """Empty for the image's own."""
    command: Sequence[str]
    env: Mapping[str, str]
    mounts: Mapping[str, str]
    gaps: Sequence[Gap] = ()


def read_container(
    container: Container, read_command: Callable[[Sequence[str]], Line[list[str]] | None]
) -> Line[list[str]] | None:
    """It is shown as the words of its entrypoint, if it states one, and of its command."""
    words = [*container.entrypoint, *container.command]
    line = read_command(words)
    serves = _IMAGE_OF_VLLM.search(container.image) or "--model" in words
    if not (line or container.entrypoint) and words and serves:
        line = read_command([*_ITS_ENTRYPOINT, *words])
        line = line and line.shown_as(lambda new: new[len(_ITS_ENTRYPOINT) :])
    if not line:
        return None
    image = Gap(f"the vLLM of {hidden(container.image) or 'the image'}, as the installed one ran")
    line = line.under(hidden(dict(container.env)), [image, *container.gaps])
    variables = dict(_that_hold_here(line.variables, container.mounts))
    return dataclasses.replace(line, variables=variables, mounts=container.mounts)


def bind_mounts(pairs: Iterable[tuple[str, str]], folder: Path) -> dict[str, str]:
    """Of each volume's source and target. One that has only a name is not a folder here."""
    return {
        target.rstrip("/"): str((folder / Path(source).expanduser()).absolute())
        for source, target in pairs
        if source.startswith(("/", ".", "~/")) and target.rstrip("/")
    }


def read_env_file(path: Path) -> dict[str, str]:
    values = dotenv.dotenv_values(stream=io.StringIO(read_text(path)), interpolate=False)
    return {name: value for name, value in values.items() if value is not None}


def stated_variables(items: Iterable[str], outside: Mapping[str, str]) -> dict[str, str]:
    """Each is `NAME=VALUE`, or the name of one to pass on."""
    parts = (item.partition("=") for item in items)
    return {
        name: value if sign else outside[name]
        for name, sign, value in parts
        if name and (sign or name in outside)
    }


def _that_hold_here(
    variables: Mapping[str, str], mounts: Mapping[str, str]
) -> Iterator[tuple[str, str]]:
    """Of its paths, only the Hub's cache is of use. The twin must not write to the others."""
    for name, value in variables.items():
        if name.startswith("HF_") and moved(value, mounts) != value:
            yield name, moved(value, mounts)
        elif not (value.startswith("/") or _OF_THE_CONTAINER.fullmatch(name)):
            yield name, value
