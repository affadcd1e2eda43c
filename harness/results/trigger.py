"""The kind of step that sets a known bug off, by which it is told in generated scenarios."""

from collections.abc import Sequence

from msgspec import Struct

from harness.evidence import StepEvidence


class Trigger(Struct, frozen=True, forbid_unknown_fields=True):
    chunk: tuple[int, int] | None = None
    """A prompt chunk has at least and at most so many tokens."""
    drafts_end: bool = False
    """A decode has no drafts, and its request had one accepted in its last step."""

    @property
    def problem(self) -> str | None:
        if not (self.chunk or self.drafts_end):
            return "`trigger` needs `chunk` or `drafts_end = true`"
        if self.chunk and not 0 < self.chunk[0] <= self.chunk[1]:
            return "`trigger.chunk` must be [least, most], from 1 token up"
        return None

    def spoilt(self, launched: Sequence[StepEvidence]) -> Sequence[StepEvidence]:
        """The first step that has all of it, and the later ones, which read what it has cached."""
        accepted: dict[int, bool] = {}
        for index, seen in enumerate(launched):
            if seen.role != "target":
                continue
            queries = seen.step.queries
            chunks = (query.count for query in queries if not query.decode)
            ends = (accepted.get(q.request) for q in queries if q.decode and not q.drafts)
            if (not self.drafts_end or any(ends)) and (
                not self.chunk or any(self.chunk[0] <= size <= self.chunk[1] for size in chunks)
            ):
                return launched[index:]
            accepted |= {query.request: query.drafts > query.rejected for query in queries}
        return ()
