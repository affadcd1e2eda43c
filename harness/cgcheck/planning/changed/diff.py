"""The files that differ between vLLM's checkout and a commit."""

from pathlib import Path
from typing import NamedTuple

from cgcheck.core.errors import BadInput
from cgcheck.core.git import checkout_of, git

_TRUNKS = ("main", "master")
_CANDIDATES = [f"{remote}{name}" for remote in ("upstream/", "origin/", "") for name in _TRUNKS]
"""Not origin/HEAD, which in a clone of one branch is that very branch."""


class Diff(NamedTuple):
    ref: str
    checkout: Path
    files: list[Path]
    """Committed since the branch left `ref`, staged, edited or untracked."""


def diff_of(package: Path, ref: str) -> Diff | str:
    """Or why it is unknown what has changed. Without a `ref`, it looks for the trunk."""
    if not (top := checkout_of(package / "__init__.py")):
        return "vLLM is not in a git checkout"
    branch = git(top, "branch", "--show-current")
    names = [ref] if ref else [name for name in _CANDIDATES if name != branch]
    name, base = next(((name, base) for name in names if (base := _base(top, name))), ("", ""))
    if not base:
        return _why_no_base(top, ref)
    changed = git(top, "diff", "-z", "--name-only", "--no-renames", base, "--")
    untracked = git(top, "ls-files", "-z", "--others", "--exclude-standard")
    if changed is None or untracked is None:
        return f"git cannot list the changes since {name}"
    files = [top / file for file in (changed + untracked).split("\0") if file]
    # The change is then among the trunk's own commits, as when CI checks a push to it.
    is_the_trunk = branch in ("", *_TRUNKS) and base == git(top, "rev-parse", "HEAD")
    if not ref and is_the_trunk and not any(file.is_relative_to(package) for file in files):
        return f"HEAD is {name} itself; name the commit to compare it with, as --changed REF"
    return Diff(name, top, files)


def _why_no_base(top: Path, ref: str) -> str:
    """Refuses a `ref` that is wrong, and not merely beyond a shallow clone's history."""
    shallow = git(top, "rev-parse", "--is-shallow-repository") == "true"
    if ref and not shallow:
        raise BadInput(
            f"--changed: HEAD and {ref!r} have no commit in common in {top}; check the name"
        )
    remedy = "the clone is shallow, so fetch more" if shallow else "name one, as --changed REF"
    return f"HEAD has no commit in common with {ref or 'another main or master branch'}; {remedy}"


def _base(top: Path, ref: str) -> str | None:
    return git(top, "merge-base", "--end-of-options", ref, "HEAD")
