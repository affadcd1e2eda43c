"""Finds the cases that a command's RESULTS and CASE mean."""

from collections.abc import Sequence

from cgcheck.core.errors import BadInput
from cgcheck.core.text import counted
from cgcheck.results.run import Case, Run, Verdict

_MOST_NAMED = 5


def wrong_cases(run: Run, given: str | None, verdicts: Sequence[Verdict]) -> list[Case]:
    """All with one of these verdicts, or the one whose id is or holds `given`."""
    if run.selection.command != "run":
        raise BadInput(
            f"these are results of `cgcheck {run.selection.command}`; run their scenarios with "
            "`cgcheck run --model ... --scenarios FILE` first"
        )
    wrong = [case for case in run.cases if case.verdict in verdicts]
    if given is None:
        if not wrong:
            raise BadInput("no case of these results has failed")
        return wrong
    name = given.strip().lower()
    if exact := next((case for case in run.cases if case.key == name), None):
        if exact not in wrong:
            raise BadInput(f"the verdict of {exact.id} is {exact.verdict}")
        return [exact]
    found = [case for case in wrong if name in case.key]
    if len(found) != 1:
        named = ", ".join(case.id for case in (found or wrong)[:_MOST_NAMED]) or "none"
        raise BadInput(f"{given!r} names {counted(len(found), 'failing case')}. Some are: {named}")
    return found
