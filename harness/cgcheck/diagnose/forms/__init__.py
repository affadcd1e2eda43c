"""Reads a serve line in the forms that people keep it in. Nothing of it is run."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from cgcheck.core.errors import BadInput
from cgcheck.core.files import MIB, read_text
from cgcheck.diagnose.forms.calls import read_call
from cgcheck.diagnose.forms.commands import read_command
from cgcheck.diagnose.forms.manifests import read_manifest
from cgcheck.diagnose.forms.scripts import read_script
from cgcheck.diagnose.forms.words import quoted_word
from cgcheck.diagnose.line import Line

_SHELL_SYNTAX = re.compile(r"\\\r?|\|[|&]?|&&?|[\d&]?>[>&]?\S*|'.*|#!.*", re.DOTALL)
"""A word like this was never read by a shell, as in `-- $(cat FILE)`."""
_PYTHON = re.compile(
    r"^[ \t]*(from vllm|import vllm|([\w.]+[ \t]*=[ \t]*|return )?[\w.]*(LLM|EngineArgs)\()"
    r"|\A\s*model\s*=\s*(\"[^\"]*\"|'[^']*')\s*,",
    re.MULTILINE,
)
_YAML = re.compile(r"^[ \t-]*(image|command|entrypoint|args):(\s|$)|\A\s*\{\s*\"", re.MULTILINE)
_NONE = (
    "nothing in this starts vLLM. Give the deployment's own line, or the file that has it: "
    "`cgcheck diagnose -- vllm serve MODEL ...`"
)


def read_line(words: Sequence[str]) -> Line[str]:
    """`words` are a command, or one text, or the name of a file that has it."""
    words = list(words[words[:1] == ["--"] :])
    try:
        if len(words) == 1 and os.path.exists(file := os.path.expanduser(words[0])):
            line = _read_text(read_text(Path(file), MIB), Path(file).parent)
        elif len(words) == 1 or any(map(_SHELL_SYNTAX.fullmatch, words)):
            line = _read_text(" ".join(w for w in words if w.rstrip("\r") != "\\"), Path())
        else:
            command = read_command(words, os.environ, read_script)
            line = (
                command.shown_as(lambda new: " ".join(map(quoted_word, new))) if command else None
            )
    except RecursionError:
        raise BadInput("the serve line is nested too deeply") from None
    if not line:
        raise BadInput(_NONE)
    if any("\0" in text for text in (*line.variables, *line.variables.values())):
        raise BadInput("a variable of the serve line has a null character")
    return line


def _read_text(text: str, folder: Path) -> Line[str] | None:
    """A web page gives no-break spaces, and an editor leaves blanks behind a backslash."""
    text = text.replace("\xa0", " ").replace("\r\n", "\n").lstrip("\ufeff")
    text = re.sub(r"\\[ \t]+\n", "\\\\\n", text)
    if _YAML.search(text):
        return read_manifest(text, folder)
    return read_call(text) if _PYTHON.search(text) else read_script(text, os.environ)
