"""Writes the table of bugs/README.md from the records: python -m tests.bug_table"""

import re
from pathlib import Path

from cgcheck.bugs.records import PATCH, read_records

PAGE = Path(__file__).parents[1] / "bugs/README.md"
HEADINGS = (
    "Bug",
    "Effect",
    "Shows",
    "Beyond a default line, it takes",
    "Seen in",
    "Fixed in",
    "Patch",
    "vLLM's scheduler reaches it",
    "Upstream",
)


def rows():
    def order(item):
        effect = item[1].effect
        return bool(item[1].fixed), not effect.startswith("wrong"), effect == "a hazard"

    yield HEADINGS
    for folder, bug in sorted(read_records().items(), key=order):
        seen = " to ".join(dict.fromkeys([bug.first, bug.confirmed]))
        patch = "yes" if (folder / PATCH).exists() else ""
        link = f"[{bug.title}]({folder.name}/README.md)"
        shows = "under graphs" if bug.graph_bug else "in every mode"
        yield link, bug.effect, shows, bug.takes, seen, bug.fixed, patch, bug.reached, bug.upstream


def renewed(page):
    first, *others = (re.sub("  +", " ", f"| {' | '.join(row)} |\n") for row in rows())
    table = first + "|---" * len(HEADINGS) + "|\n" + "".join(others)
    return re.sub(r"^\| Bug \|.*\n(\|.*\n)*", lambda _: table, page, flags=re.MULTILINE)


if __name__ == "__main__":
    PAGE.write_text(renewed(PAGE.read_text()))
