"""An engine's limits, each with the range that cgcheck takes."""

from collections.abc import Iterable
from typing import Annotated

from msgspec import Meta, Struct

MOST_CAPTURE_SIZES = 128
_Tokens = Annotated[int, Meta(ge=1, le=1 << 16)]


class Limits(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """One that is left at its default is not stated."""

    max_num_seqs: Annotated[int, Meta(ge=1, le=4096)] = 0
    max_num_batched_tokens: _Tokens = 0
    max_model_len: Annotated[int, Meta(ge=1, le=1 << 15)] = 0
    cache_tokens: Annotated[int, Meta(ge=1, le=1 << 22)] = 0
    capture_sizes: Annotated[
        tuple[_Tokens, ...], Meta(min_length=1, max_length=MOST_CAPTURE_SIZES)
    ] = ()

    def changed_by(self, changes: "Limits") -> "Limits":
        names = Limits.__struct_fields__
        return Limits(*(getattr(changes, name) or getattr(self, name) for name in names))


def thinned(sizes: Iterable[int], most: int) -> tuple[int, ...]:
    """An even spread of the captured sizes, with the smallest and the largest."""
    ordered = sorted(set(sizes))
    if len(ordered) <= most:
        return tuple(ordered)
    return tuple(ordered[n * (len(ordered) - 1) // (most - 1)] for n in range(most))
