"""What a failure reads like."""

from collections import Counter

from cgcheck.core.text import command, printable
from cgcheck.results.run import Case

_LOG_LINES = 12


def describe_failure(case: Case, most_findings: int = 12) -> str:
    """Cause first. Of many findings of one kind, only the first few are spelt out."""
    where = f"{case.backend}, {case.mode}"
    lines = []
    step = None
    kinds, seen = Counter(finding.kind for finding in case.findings), Counter[str]()
    for finding in case.findings:
        rank, alike = seen[finding.kind], kinds[finding.kind]
        seen[finding.kind] += 1
        share = max(1, most_findings // len(kinds))
        if rank == share:
            lines.append(f"{finding.kind}: and {alike - share} more.")
        if rank >= share:
            continue
        if finding.step != step:
            step = finding.step
            lines.append(f"{where}, {step}" if step else where)
        lines.append(f"{finding.kind}{' (hazard)' if finding.hazard else ''}: {finding.message}")
        lines += [f"  | {line}" for line in finding.log.splitlines()[-_LOG_LINES:]]
    if case.reason:
        lines.append(f"{where}: {case.reason}")
    lines += [f"{name}: {file}" for name, file in (("Log", case.log), ("Dump", case.dump)) if file]
    if case.repeat:
        lines.append(f"Repeat: {command(case.repeat)}")
    return "\n".join(map(printable, lines))
