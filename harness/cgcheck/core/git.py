"""What git knows about a file's checkout."""

import subprocess
from pathlib import Path


def git(folder: Path, *arguments: str) -> str | None:
    """None if that fails, or if there is no git."""
    try:
        done = subprocess.run(
            ["git", "-C", folder, *arguments], capture_output=True, text=True, check=True
        )
    except (OSError, UnicodeError, subprocess.CalledProcessError):
        return None
    return done.stdout.removesuffix("\n")


def checkout_of(file: Path) -> Path | None:
    """The one that tracks it. An environment inside a checkout is no part of that."""
    if git(file.parent, "ls-files", "--error-unmatch", "--", file.name) is None:
        return None
    top = git(file.parent, "rev-parse", "--show-toplevel")
    return Path(top) if top else None


def commit_of(file: Path) -> str:
    """Empty outside a checkout. It ends in `-dirty` if any tracked file has changed."""
    top = checkout_of(file)
    described = top and git(top, "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*")
    return described or ""
