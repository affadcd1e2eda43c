"""Which ranks is a finding about?"""

from collections.abc import Sequence

from msgspec.structs import replace

from cgcheck.core.evidence import Evidence
from cgcheck.core.finding import Finding
from cgcheck.core.ranks import name_ranks


def first_of_all_ranks(alike: Sequence[Finding], evidence: Evidence) -> Finding:
    """Ranks sum their parts up, so all may have wrong rows of which one is the cause."""
    first = alike[0]
    if first.ranks or not first.at or first.at.rank is None:
        return first
    ranks = sorted({f.at.rank for f in alike if f.at and f.at.rank is not None})
    note = f" The same is seen on {name_ranks(ranks)}." if len(ranks) > 1 else ""
    seen = next((step.inspection for step in evidence.steps if step.id == first.at), None)
    if first.kind in ("output-mismatch", "reference-mismatch") and seen and seen.wrong_graphs:
        ranks = list(seen.wrong_graphs)
        note = f" The graph of {name_ranks(ranks)} is enough for it, if the others run eagerly."
        first = next((f for f in alike if f.at == replace(first.at, rank=ranks[0])), first)
    return replace(first, message=first.message + note, ranks=tuple(ranks))
