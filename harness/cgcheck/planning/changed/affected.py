"""Sets a diff against the engines' footprints."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path

from cgcheck.core.text import abridged, counted
from cgcheck.planning.changed.diff import Diff
from cgcheck.planning.changed.footprints import Footprint, imports_of
from cgcheck.planning.selection import Changed

_NEVER_LOADED = re.compile(
    r"(docs|tests|examples|benchmarks|docker|results|\.\w[\w-]*)/.*|.*\.md|\.[\w.-]+|LICENSE|DCO",
    re.DOTALL,
)
"""These are neither built nor imported."""
_MOST_REASONS = 12


def affected(
    diff: Diff | str, package: Path, engines: Collection[str], footprints: Mapping[str, Footprint]
) -> Changed:
    """When in doubt, an engine runs."""
    if isinstance(diff, str):
        return Changed("an unknown commit", why=(f"all run, as {diff}",))
    modules = []
    for file in diff.files:
        if file.is_relative_to(package) and file.suffix == ".py":
            modules.append(str(file.relative_to(package)))
        elif not _NEVER_LOADED.fullmatch(name := str(file.relative_to(diff.checkout))):
            return Changed(diff.ref, why=(f"all run, as {name} may be built or read by any",))
    reasons: defaultdict[str, list[str]] = defaultdict(list)
    for engine in engines:
        reasons[_why(footprints.get(engine), package, modules)].append(engine)
    skipped = reasons.pop("", [])
    why = [f"{_named(found)}: {reason}" for reason, found in reasons.items()]
    why += (
        [f"{counted(len(skipped), 'engine')} left out: none loads a changed file"]
        if skipped
        else []
    )
    return Changed(diff.ref, tuple(sorted(skipped)), tuple(why[-_MOST_REASONS:]))


def _why(footprint: Footprint | None, package: Path, modules: list[str]) -> str:
    if not modules:
        return ""
    if footprint is None:
        return "no whole run has shown yet what each loads"
    if changed := next((name for name in modules if name in footprint), None):
        return f"each loads {package.name}/{changed}"
    if any(imports_of(package / name) != digest for name, digest in footprint.items()):
        return "vLLM's imports have changed since the last whole run of each"
    return ""


def _named(engines: list[str]) -> str:
    backends = ", ".join(sorted({engine.partition("/")[0] for engine in engines}))
    return f"{counted(len(engines), 'engine')} of {abridged(backends, 80)}"
