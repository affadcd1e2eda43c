"""What the command lines of pytest, `cgcheck run` and `cgcheck explore` have in common."""

from collections.abc import Callable, Iterable
from pathlib import Path

LATEST = Path("results/latest")
PATH_OPTIONS = ("--results", "--scenarios", "--known-failures", "--model", "--dump", "--resume")
DEBUG_IN_PYTEST = "--debug-engine"
Add = Callable[..., object]
"""argparse's `add_argument`, or pytest's `addoption`."""


def add_run_options(add: Add, debug: str = "--debug") -> None:
    """pytest has a `--debug` of its own, so it needs another name for ours."""
    add_shared_options(add)
    add_repeated(add, "--batch", "SPEC", "run these comma-separated steps, such as 3q1s200,2q1s201")
    add_repeated(add, "--scenarios", "FILE", "run the scenarios of this TOML file")
    text = "only the engines that a vLLM checkout's diff against REF can affect (default: main)"
    add("--changed", nargs="?", const="", metavar="REF", help=text)
    add("--results", default=str(LATEST), metavar="DIR", help=f"default: {LATEST}")
    add_repeated(add, "--resume", "DIR", "keep the engines that ran there without a failure")
    add("--shard-id", type=int, metavar="N", help="run this shard, counted from 0")
    add("--num-shards", type=int, metavar="N", help="split the engines into this many shards")
    text = "run one engine on this terminal, with no hang timeout, so that breakpoints work"
    add(debug, action="store_true", dest="debug_engine", help=text)
    add("--dump", metavar="DIR", help="save the tensors of failing steps there, as safetensors")


def add_shared_options(add: Add) -> None:
    add_repeated(add, "--backend", "NAME", "only this attention backend")
    add_repeated(add, "--mode", "MODE", "only eager, piecewise or full")
    add_repeated(add, "--engine", "NAME", "only engines whose id has these parts, as llama/FULL")
    add_repeated(add, "--only", "NAME", "only the scenario of this name")
    add_repeated(add, "--engine-arg", "NAME=VALUE", "an argument of vLLM, such as block_size=32")
    text = "check this model's config, or the defaults of this class of vLLM, shrunk"
    add("--model", action="append", default=[], metavar="NAME_OR_FOLDER", help=text)
    add("--trust-remote-code", action="store_true", help="let that model run its own Python files")
    text = "gate (the default), nightly or architectures"
    add("--profile", default="gate", metavar="NAME", help=text)
    add_repeated(add, "--known-failures", "FILE", "let this file's bugs through too")
    text = "let none of the vLLM bugs through that cgcheck has records of"
    add("--no-known-failures", action="store_true", help=text)
    add("--no-mps", action="store_true", help="let engines take turns on a GPU, without MPS")
    add_machine_options(add)


def add_machine_options(add: Add) -> None:
    add("--require-gpu", action="store_true", help="stop if there is no GPU, and never emulate")
    add("--emulate", action="store_true", help="emulate on the CPU even if there is a GPU")
    text = "how long an engine may neither answer nor compile (default: 120)"
    add("--hang-timeout", type=float, default=120, metavar="SECONDS", help=text)


def add_repeated(add: Add, option: str, metavar: str, text: str) -> None:
    add(option, action="append", default=[], metavar=metavar, help=f"{text} (repeatable)")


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
