"""The files that differ between vLLM's checkout and a commit."""

from pathlib import Path
from typing import NamedTuple

from harness.core.errors import BadInput
from harness.core.git import checkout_of, git

_MAIN_BRANCHES = ("upstream/main", "origin/HEAD", "origin/main", "main", "HEAD")


class Diff(NamedTuple):
    ref: str
    checkout: Path
    files: list[Path]
    """Committed since the branch left `ref`, staged, edited or untracked."""


def diff_of(package: Path, ref: str) -> Diff | None:
    """None if the package is in no checkout. Without a `ref`, it takes the main branch."""
    if not (top := checkout_of(package / "__init__.py")):
        return None
    bases = ((name, _base(top, name)) for name in ([ref] if ref else _MAIN_BRANCHES))
    name, base = next((found for found in bases if found[1]), (ref, None))
    if not base:
        raise BadInput(
            f"--changed: HEAD and {name!r} have no commit in common in {top}; check the name, and "
            "fetch more history if the clone is shallow"
        )
    changed = git(top, "diff", "-z", "--name-only", "--no-renames", base, "--")
    untracked = git(top, "ls-files", "-z", "--others", "--exclude-standard")
    if changed is None or untracked is None:
        return None
    return Diff(name, top, [top / file for file in (changed + untracked).split("\0") if file])


def _base(top: Path, ref: str) -> str | None:
    return git(top, "merge-base", "--end-of-options", ref, "HEAD")
