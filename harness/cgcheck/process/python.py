"""Starts a function of cgcheck in a new Python, also from a checkout that is not installed."""

import sys
from pathlib import Path

import cgcheck


def python_calling(function: str, *arguments: object) -> list[str]:
    """The command for it. `function` is its module and its name, with a dot between them."""
    module, _, name = function.rpartition(".")
    code = (
        f"import sys; sys.path.append({str(Path(cgcheck.__file__).parents[1])!r}); "
        f"from {module} import {name}; {name}(*{arguments!r})"
    )
    # -P keeps the user's folder off the path, where it could shadow a package.
    return [sys.executable, "-P", "-c", code]
