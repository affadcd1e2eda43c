"""The text of an issue for vLLM's tracker."""

import re

from msgspec.structs import asdict, replace

from cgcheck.core.survey import Environment
from cgcheck.report.failure import describe_failure
from cgcheck.report.markup import fenced, markdown_table, plain
from cgcheck.report.table import text_table
from cgcheck.repro.script import Script
from cgcheck.results.run import Case

_EMULATED = "**This was emulated on the CPU.** Run the script on a GPU before you report it."
# vLLM has a models/transformers of its own.
_PACKAGES = "cgcheck|vllm|torch|triton|flashinfer|(?<!models/)transformers"
_LOCAL_FOLDERS = re.compile(rf'(?<=File ")[^"\n]*/(?=(?:{_PACKAGES})/)')


def issue_text(
    title: str, case: Case, environment: Environment, script: Script, output: str
) -> str:
    versions = [[key, value] for key, value in asdict(environment).items() if value]
    findings = describe_failure(replace(case, repeat=(), log="", dump="", reason=""), 6)
    blocks = [
        f"# [Bug]: {plain(title)}",
        *([_EMULATED] if environment.emulated else []),
        "## Environment",
        markdown_table(text_table(["Part", "Version"], versions)),
        "## To repeat it",
        f"The script needs only vLLM, and exits with 0 once this is fixed. {script.reach}",
        fenced(script.text.strip(), "python"),
        "It prints:",
        fenced(_LOCAL_FOLDERS.sub("", output), "text"),
        "## What cgcheck has found",
        "Causes come first. `3q1s200` is three requests with 1 new token each, and 200 in all.",
        fenced(_LOCAL_FOLDERS.sub("", findings), "text"),
    ]
    return "\n\n".join(blocks) + "\n"
