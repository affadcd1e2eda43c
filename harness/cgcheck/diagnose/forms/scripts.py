"""Finds the command that starts vLLM in a shell script, with the variables that it gets."""

import dataclasses
import re
from collections.abc import Iterator, Mapping, Sequence

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from cgcheck.core.deployment import Gap
from cgcheck.core.errors import BadInput
from cgcheck.core.secrets import PLACEHOLDER, hidden, masked, shell_word
from cgcheck.diagnose.forms.commands import read_command
from cgcheck.diagnose.forms.words import UNKNOWN, Word, quoted_word, unknown, value_of, words_of
from cgcheck.diagnose.line import Line, only_one

_BRANCHES = ("if_statement", "case_statement", "for_statement", "while_statement")
_SETS_UP_PYTHON = re.compile(r".*(activate|conda\.sh)")
_LONGEST_VALUE, _MOST_COMMANDS = 1 << 17, 100


def read_script(text: str, outside: Mapping[str, str]) -> Line[str] | None:
    """It is shown as that command, after the assignments that lead up to it."""
    script = _Script(text, outside)
    return only_one(script.found, "commands")


class _Script:
    def __init__(self, text: str, outside: Mapping[str, str]) -> None:
        self._bytes = text.encode(errors="surrogateescape")
        self._values: dict[str, Sequence[str]] = {name: [each] for name, each in outside.items()}
        self._outside, self._exported = outside, dict(outside)
        self._assignments: list[tuple[str, str, str]] = []
        """The source of each, with its name and value."""
        self._gaps: list[Gap] = []
        self.found: dict[str, Line[str]] = {}
        root = Parser(Language(tree_sitter_bash.language())).parse(self._bytes).root_node
        if root.has_error:
            line = _first_error(root).start_point.row + 1
            raise BadInput(f"the serve line cannot be read: line {line} is not valid in a shell")
        self._follow(root, certain=True)

    def _text(self, first: Node, last: Node | None = None) -> str:
        return self._bytes[first.start_byte : (last or first).end_byte].decode(
            errors="surrogateescape"
        )

    def _follow(self, node: Node, certain: bool) -> None:
        if node.type == "command":
            self._command(node)
        elif node.type == "variable_assignment":
            self._assign(node, certain, "")
        elif node.type in ("declaration_command", "unset_command"):
            self._declare(node, certain)
        elif node.type == "for_statement" and (name := node.child_by_field_name("variable")):
            self._values[self._text(name)] = [unknown(f"${self._text(name)}, which a loop sets")]
        if node.type not in ("command", "variable_assignment", "declaration_command"):
            for number, child in enumerate(node.named_children):
                # `a && b` is how people write two steps, and `[ a ] && b` a condition.
                tested = node.type == "list" and number and "[" in self._text(node)[:1]
                self._follow(child, certain and not (tested or node.type in _BRANCHES))

    def _declare(self, node: Node, certain: bool) -> None:
        keyword, *parts = node.children
        exports = keyword.type == "export" or "-x" in map(self._text, parts)
        for part in parts:
            name = self._text(part.child_by_field_name("name") or part)
            if exports:
                self._exported[name] = " ".join(self._values.get(name, []))
            if part.type == "variable_assignment":
                self._assign(part, certain, "export " if exports else "")
            elif exports or keyword.type == "unset":
                self._assignments.append((f"{keyword.type} {name}", name, ""))
            if keyword.type == "unset":
                self._values.pop(name, None)
                self._exported.pop(name, None)

    def _assign(self, node: Node, certain: bool, keyword: str) -> None:
        name, sign, *given = node.children
        variable, earlier = self._text(name), self._values.get(self._text(name), [])
        earlier = earlier if sign.type == "+=" else []
        if given and given[0].type == "array":
            items = (item for item in given[0].named_children if item.type != "comment")
            words = words_of(" ".join(map(self._text, items)), self._values)
            values = [*earlier, *(value for word in words for value in word.values)]
        else:
            added = value_of(self._text(given[0], node), self._values) if given else ""
            values = ["".join(earlier) + added]
        if sum(map(len, values)) + len(values) > _LONGEST_VALUE:
            raise BadInput(f"${variable} grows beyond {_LONGEST_VALUE:,} characters")
        if not certain:
            values = [unknown(f"${variable}, which the script sets under a condition")]
        self._values[variable] = values
        if variable in self._exported:
            self._exported[variable] = " ".join(values)
        self._assignments.append((keyword + self._text(node), variable, " ".join(values)))

    def _command(self, node: Node) -> None:
        statement = _statement(node)
        source = " ".join([self._text(node), *self._behind_redirections(statement)])
        words = list(words_of(source, self._values))
        values, place = [v for word in words for v in word.values], node.start_point.row + 1
        if self.found and source.startswith("--"):
            raise BadInput(f"line {place} begins with a flag; is a backslash missing above it?")
        if values[:1] in (["source"], ["."]) and not _SETS_UP_PYTHON.fullmatch(values[-1]):
            self._gaps.append(Gap(f"the variables that {masked(words[-1].source)} sets"))
        if not (line := read_command(values, self._exported, read_script)):
            return
        if len(self.found) >= _MOST_COMMANDS:
            raise BadInput(f"over {_MOST_COMMANDS} commands start vLLM; give only one")
        if found := UNKNOWN.search(" ".join(line.arguments)):
            raise BadInput(f"line {place} needs {found[1]}")
        own = {n: v for n, v in self._exported.items() if self._outside.get(n) != v}
        if line.mounts is None:  # A container gets only the variables that it is handed.
            line = line.under({n: v if UNKNOWN.search(v) else hidden(v, n) for n, v in own.items()})
        line = line.under({}, self._gaps)
        before, after = self._assignments.copy(), self._redirections(statement, node)
        self.found[f"line {place}"] = _without_unknown_variables(line).shown_as(
            lambda new: "\n".join(
                [*map(_assignment, before), _laid_out(new, words, source) + after]
            )
        )

    def _behind_redirections(self, statement: Node) -> Iterator[str]:
        """The grammar takes the arguments after a redirection for more of its targets."""
        for redirect in statement.children_by_field_name("redirect"):
            yield from map(self._text, redirect.children_by_field_name("destination")[1:])

    def _redirections(self, statement: Node, command: Node) -> str:
        parts = [
            self._text(redirect, targets[0])
            for redirect in statement.children_by_field_name("redirect")
            if statement != command and (targets := redirect.children_by_field_name("destination"))
        ]
        if (pipeline := statement.parent) and pipeline.type == "pipeline":
            later = (
                child for child in pipeline.children if child.start_byte > statement.start_byte
            )
            parts += map(self._text, later)
            statement = pipeline
        parts += ["&"] if statement.next_sibling and statement.next_sibling.type == "&" else []
        return "".join(f" {masked(part)}" for part in parts)


def _statement(command: Node) -> Node:
    """With its redirections, which the grammar gives to all of `a && b`."""
    node = command
    while node.parent and node.parent.type in ("list", "pipeline") and not node.next_sibling:
        node = node.parent
    return node.parent if node.parent and node.parent.type == "redirected_statement" else command


def _first_error(node: Node) -> Node:
    return next((_first_error(child) for child in node.children if child.has_error), node)


def _without_unknown_variables(line: Line[list[str]]) -> Line[list[str]]:
    lost = {name: why for name, value in line.variables.items() if (why := UNKNOWN.search(value))}
    gaps = [
        Gap(f"{n}, which needs {why[1]}", n) for n, why in lost.items() if n.startswith("VLLM_")
    ]
    known = {name: value for name, value in line.variables.items() if name not in lost}
    return dataclasses.replace(line, variables=known, gaps=(*line.gaps, *gaps))


def _assignment(assigned: tuple[str, str, str]) -> str:
    source, name, value = assigned
    if UNKNOWN.search(value) or hidden(value, name) == value:
        return source if PLACEHOLDER.search(source) else masked(source)
    return f"{source.partition('=')[0]}={shell_word(hidden(value, name))}"


def _laid_out(new: Sequence[str], words: Sequence[Word], source: str) -> str:
    """Each word that is left stays as it was written."""
    sources = {word.values[0]: word.source for word in words if len(word.values) == 1}
    gap, parts = " \\\n  " if "\\\n" in source else " ", []
    for value in new:
        written = None if PLACEHOLDER.search(value) else sources.get(value)
        parts += [
            gap if value.startswith("--") else " ",
            masked(written or "") or quoted_word(value),
        ]
    return "".join(parts[1:])
