"""Finds the Compose service or the Kubernetes container that starts vLLM."""

import json
import os
import re
import shlex
import textwrap
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from cgcheck.core.deployment import Gap
from cgcheck.core.errors import BadInput
from cgcheck.core.secret_patterns import names_a_secret
from cgcheck.core.secrets import PLACEHOLDER, masked
from cgcheck.diagnose.forms.commands import in_a_container
from cgcheck.diagnose.forms.containers import (
    Container,
    bind_mounts,
    read_env_file,
    stated_variables,
)
from cgcheck.diagnose.forms.scripts import read_script
from cgcheck.diagnose.forms.words import UNKNOWN, expanded
from cgcheck.diagnose.line import Line, only_one

_Table = dict[str, Any]
_OF_COMPOSE = re.compile(r"\$\$|\$(?P<name>[A-Za-z_]\w*)|\$\{(?P<braced>(?:[^{}]|\{[^{}]*\})*)\}")
_OF_KUBERNETES = re.compile(r"\$\((\w+)\)")
_NO_CONTAINERS = re.compile(r"x-.*|\w*Probe|lifecycle|healthcheck|initContainers|metadata")


def read_manifest(text: str, folder: Path) -> Line[str] | None:
    """It is shown as the keys that hold its command."""
    try:
        documents = list(yaml.safe_load_all(textwrap.dedent(text)))
    except (yaml.YAMLError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f" in line {mark.line + 1}" if mark else ""
        cause = masked(getattr(error, "problem", None) or type(error).__name__)
        raise BadInput(f"the serve line is not valid YAML{where}: {cause}") from None
    found: dict[str, Line[str]] = {}
    for name, table, parent in _containers(documents, "", {}, set()):
        of_a_pod = bool(table.keys() & {"name", "args", "env"})
        try:
            line = _of_a_pod(table, parent) if of_a_pod else _of_compose(table, folder)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            kind = "a Kubernetes container" if of_a_pod else "a Compose service"
            cause = masked(f"{type(error).__name__}: {error}")
            raise BadInput(f"{name or 'this'} is not {kind}: {cause}") from None
        if line and (lacking := UNKNOWN.search(" ".join(line.arguments))):
            raise BadInput(f"{name or 'the container'} needs {lacking[1]}")
        if line:
            found[name if name not in found else f"{name} {len(found) + 1}"] = line
    return only_one(found, "containers")


def _containers(
    node: Any, key: str, parent: _Table, seen: set[int]
) -> Iterator[tuple[str, _Table, _Table]]:
    """Each with its name, and the table that holds it. An alias is followed once."""
    if not isinstance(node, dict | list) or id(node) in seen or _NO_CONTAINERS.fullmatch(key):
        return
    seen.add(id(node))
    if isinstance(node, list):
        for item in node:
            yield from _containers(item, key, parent, seen)
    elif node.keys() & {"command", "entrypoint", "args"}:
        yield masked(str(node.get("name", key))), node, parent
    else:
        for name, value in node.items():
            yield from _containers(value, str(name), node, seen)


def _of_compose(service: _Table, folder: Path) -> Line[str] | None:
    outside = read_env_file(folder / ".env") if (folder / ".env").is_file() else {}
    outside |= os.environ
    values = {name: [value] for name, value in outside.items()}

    def filled(value: Any) -> str:
        def one(found: re.Match[str]) -> str:
            if not (kind := found.lastgroup):
                return "$"
            return "".join(filter(None, expanded(found[0], found[kind], values, split=False)))

        return _OF_COMPOSE.sub(one, _scalar(value))

    def words(key: str) -> list[str]:
        given = service.get(key) or []
        return shlex.split(filled(given)) if isinstance(given, str) else list(map(filled, given))

    env: dict[str, str] = {}
    files = service.get("env_file") or []
    for file in [files] if isinstance(files, str) else files:
        path = folder / filled(file["path"] if isinstance(file, dict) else file)
        optional = isinstance(file, dict) and file.get("required") is False
        env |= {} if optional and not path.exists() else read_env_file(path)
    stated = service.get("environment") or []
    if isinstance(stated, dict):
        stated = [name if v is None else f"{name}={_scalar(v)}" for name, v in stated.items()]
    # Compose leaves a variable that is not set empty.
    env |= stated_variables((UNKNOWN.sub("", filled(item)) for item in stated), outside)
    volumes = (
        (filled(each.get("source", "")), filled(each["target"]))
        if isinstance(each, dict)
        else (*filled(each).split(":"), "")[:2]
        for each in service.get("volumes") or []
    )
    mounts = bind_mounts(((source, target) for source, target in volumes), folder)
    image = UNKNOWN.sub("", filled(service.get("image", "")))
    container = Container(image, words("entrypoint"), words("command"), env, mounts)
    return _read(container, service, ("entrypoint", "command"), _for_compose)


def _of_a_pod(table: _Table, pod: _Table) -> Line[str] | None:
    env: dict[str, str] = {}
    gaps = [Gap("the variables of envFrom")] if table.get("envFrom") else []

    def filled(value: Any) -> str:
        return _OF_KUBERNETES.sub(lambda found: env.get(found[1], found[0]), _scalar(value))

    for variable in table.get("env") or []:
        name = variable["name"]
        if "valueFrom" not in variable:
            env[name] = filled(variable.get("value", ""))
        elif name in os.environ:
            env[name] = os.environ[name]
        elif name.startswith("VLLM_") and not names_a_secret(name):
            gaps.append(Gap(f"{name}, which comes from valueFrom; set it for cgcheck too", name))
    sources = {
        v["name"]: v["hostPath"]["path"] for v in pod.get("volumes") or [] if "hostPath" in v
    }
    volumes = (
        (os.path.join(sources[each["name"]], each.get("subPath", "")), each["mountPath"])
        for each in table.get("volumeMounts") or []
        if each["name"] in sources
    )
    if any(isinstance(table.get(key), str) for key in ("command", "args")):
        raise TypeError("`command` and `args` must be lists")
    program, arguments = (list(map(filled, table.get(key) or [])) for key in ("command", "args"))
    mounts = bind_mounts(volumes, Path())
    container = Container(str(table.get("image", "")), program, arguments, env, mounts, gaps)
    return _read(container, table, ("command", "args"), str)


def _read(
    container: Container, table: _Table, keys: tuple[str, str], escaped: Callable[[str], str]
) -> Line[str] | None:
    def show(words: list[str]) -> str:
        """An entrypoint that holds flags or a script takes the change, and so all the words."""
        count = len(container.entrypoint)
        apart = container.command and words[:count] == list(container.entrypoint)
        parts = (words[:count], words[count:]) if apart else (words, [])
        shown = {
            key: _joined(part, escaped)
            if isinstance(table.get(key), str)
            else [*map(escaped, part)]
            for key, part in zip(keys, parts, strict=True)
            if part or table.get(key)
        }
        return yaml.safe_dump(shown, sort_keys=False, allow_unicode=True, width=1 << 20).rstrip()

    line = in_a_container(container, read_script)
    return line.shown_as(show) if line else None


def _joined(words: list[str], escaped: Callable[[str], str]) -> str:
    return escaped(shlex.join(words))


def _for_compose(text: str) -> str:
    """Compose fills the placeholders in, and no other variable."""
    return re.sub(rf"{PLACEHOLDER.pattern}|\$", lambda found: found[0] if found[1] else "$$", text)


def _scalar(value: Any) -> str:
    if isinstance(value, list | Mapping):
        raise TypeError("a list or a table stands where a word must; put it in quotes")
    return json.dumps(value) if isinstance(value, bool) else str(value)
