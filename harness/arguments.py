"""Keeps pytest from taking the value of one of our options for a path to collect."""

from collections.abc import Iterable

PATH_OPTIONS = ("--results", "--scenarios", "--known-failures", "--model")


def attach_paths(arguments: Iterable[str]) -> tuple[str, ...]:
    """`--results DIR` as `--results=DIR`.

    pytest looks for conftest.py before it knows our options, beside any argument that exists.
    """
    attached: list[str] = []
    for argument in map(str, arguments):
        if attached and attached[-1] in PATH_OPTIONS and not argument.startswith("-"):
            attached[-1] += f"={argument}"
        else:
            attached.append(argument)
    return tuple(attached)
