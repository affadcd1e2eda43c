"""Reads the arguments of an `LLM(...)` call from Python source."""

import ast
import contextlib
import os
import textwrap
from collections import defaultdict
from typing import Any

from cgcheck.core.errors import BadInput
from cgcheck.core.secrets import hidden
from cgcheck.diagnose.line import Changes, Line, changed, only_one

_STARTS_VLLM = ("LLM", "EngineArgs", "AsyncEngineArgs")
_ENUMS = ("torch", "Mode", "Enum")
_NO_FLAG = ("disable_log_stats", "chat_template", "chat_template_config")
_MOST_NODES = 100_000


class _Unknown(Exception):
    """Only running the program would tell."""


def read_call(text: str) -> Line[str] | None:
    """The arguments alone will do. It is shown as the call, with its variables."""
    text = textwrap.dedent(text)
    with contextlib.suppress(SyntaxError, ValueError):
        if (call := ast.parse(f"LLM({text}\n)", mode="eval").body) and text.lstrip()[:5] == "model":
            text = ast.unparse(call)
    try:
        program = _Program(ast.parse(text))
    except (SyntaxError, ValueError, MemoryError) as error:
        line = getattr(error, "lineno", 1)
        raise BadInput(f"the serve line cannot be read: line {line} is not valid Python") from None
    return only_one({f"line {call.lineno}": program.line(call) for call in program.calls}, "calls")


class _Program:
    def __init__(self, tree: ast.Module) -> None:
        self._assigned: defaultdict[str, list[ast.expr | None]] = defaultdict(list)
        self._environment: list[tuple[ast.expr, ast.expr]] = []
        self._budget = _MOST_NODES
        self.calls: list[ast.Call] = []
        values: dict[ast.AST, ast.expr | None] = {}
        for node in ast.walk(tree):
            match node:
                case ast.Assign([ast.Subscript(table, key)], value) if _name(table) == "environ":
                    self._environment.append((key, value))
                case ast.Assign([target], value) | ast.AnnAssign(target, _, value):
                    values[target] = value
                case ast.Call(ast.Attribute(table, "setdefault"), [key, value]) if (
                    _name(table) == "environ"
                ):
                    self._environment.append((key, value))
                case ast.Call(function) if _name(function) in _STARTS_VLLM:
                    self.calls.append(node)
                case ast.Name(name, ast.Store()) | ast.arg(name):
                    self._assigned[name].append(values.get(node))
                case ast.Subscript(ast.Name(name), _, ast.Store()) | ast.Attribute(ast.Name(name)):
                    self._assigned[name].append(None)  # It may be changed in place.

    def line(self, call: ast.Call) -> Line[str]:
        given: dict[str, Any] = {}
        for keyword in [*(ast.keyword("model", value) for value in call.args[:1]), *call.keywords]:
            given |= self._stated(keyword.arg or "**", keyword, call.lineno)
        variables = {}
        for key, value in self._environment:
            with contextlib.suppress(_Unknown):
                variables[str(self._value(key))] = str(self._value(value))
        given, variables = hidden(given), hidden(variables)
        if not isinstance(given.get("model"), str):
            raise BadInput(f"the call in line {call.lineno} names no model")
        if isinstance(level := given.get("compilation_config"), int):
            given["compilation_config"] = {"mode": level}
        flags = {name: value for name, value in given.items() if name not in (*_NO_FLAG, "model")}

        def show(changes: Changes) -> str:
            lines = [f"os.environ[{name!r}] = {value!r}" for name, value in variables.items()]
            kept = ((n, v) for n, v in {**given, **changes}.items() if v is not None)
            return "\n".join(
                [*lines, f"{_name(call.func)}(", *(f"    {n}={v!r}," for n, v in kept), ")"]
            )

        arguments = tuple(changed([given["model"]], flags))
        return Line(arguments, show, variables, offline=_name(call.func) == "LLM")

    def _stated(self, name: str, keyword: ast.keyword, line: int) -> dict[str, Any]:
        try:
            return self._keywords([keyword])
        except _Unknown as error:
            raise BadInput(
                f"`{name}` in line {line} needs {error}, and cgcheck runs no code; write its value"
            ) from None

    def _keywords(self, keywords: list[ast.keyword]) -> dict[str, Any]:
        table: dict[str, Any] = {}
        for keyword in keywords:
            value = self._value(keyword.value)
            if not (keyword.arg or isinstance(value, dict)):
                raise _Unknown("a dict")
            table |= {keyword.arg: value} if keyword.arg else value
        return table

    def _value(self, node: ast.expr | None) -> Any:
        self._budget -= 1
        if self._budget < 0:
            raise BadInput(f"the call's arguments have more than {_MOST_NODES:,} parts")
        match node:
            case ast.Constant(str() | int() | float() | None as value):
                return value
            case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as value)):
                return -value
            case ast.BinOp(ast.Constant(int(left)), ast.Mult(), ast.Constant(int(right))):
                return left * right
            case ast.List(items) | ast.Tuple(items) | ast.Set(items):
                return [self._value(item) for item in items]
            case ast.Dict(keys, values):
                names = (str(self._value(key)) if key else None for key in keys)
                return self._keywords(list(map(ast.keyword, names, values)))
            case ast.Name(name) if len(self._assigned[name]) == 1 and self._assigned[name][0]:
                return self._value(self._assigned[name][0])
            case ast.Attribute(owner, member) if _name(owner).endswith(_ENUMS):
                return member
            case ast.Call(function, [], keywords) if _name(function).endswith(("dict", "Config")):
                return self._keywords(keywords)
            case ast.Subscript(table, ast.Constant(str(name))) if _name(table) == "environ":
                if name in os.environ:
                    return os.environ[name]
                raise _Unknown(f"${name}, which is not set")
        raise _Unknown(f"`{_name(node)}`" if _name(node) else "an expression")


def _name(node: ast.AST | None) -> str:
    """The last part of a dotted one."""
    return str(getattr(node, "attr", None) or getattr(node, "id", ""))
