"""Does a fixed buffer still hold what an earlier step has put there?"""

from collections.abc import Iterator

from cgcheck.checks.describe import finding_at
from cgcheck.core.evidence import StaleField, StepEvidence
from cgcheck.core.finding import Finding


def stale_contents(step: StepEvidence) -> Iterator[Finding]:
    """Only a step that has gone wrong is searched, so this names a cause and raises no alarm."""
    for field in step.explanation.stale if step.explanation else ():
        name = f"{field.name} of {field.layer}"
        held, wanted = (", ".join(f"{v:.10g}" for v in each) for each in (field.held, field.wanted))
        start = "" if field.column is None else f" from column {field.column} on"
        message = (
            f"{name} was not refilled in {_rows(field)}. Row {field.rows[0]} holds {held}{start}"
        )
        if field.repairs:
            message += f", and should hold {wanted}, as in {field.source}."
            message += " With that, the step is right."
        else:
            message += f". In {field.source} it holds {wanted}, which changes the step's rows."
        yield finding_at(step, "stale-contents", message, field=name)


def _rows(field: StaleField) -> str:
    rest = field.row_count - len(field.rows)
    listed = ", ".join(map(str, field.rows)) + (f" and {rest:,} more" if rest else "")
    return f"row{'s' if field.row_count > 1 else ''} {listed}"
