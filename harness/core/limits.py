"""An engine's limits, each with the range that cgcheck takes."""

from typing import Annotated

from msgspec import Meta, Struct

_Tokens = Annotated[int, Meta(ge=1, le=1 << 16)]


class Limits(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """One that is left at its default is not stated."""

    max_num_seqs: Annotated[int, Meta(ge=1, le=4096)] = 0
    max_num_batched_tokens: _Tokens = 0
    max_model_len: Annotated[int, Meta(ge=1, le=1 << 15)] = 0
    cache_tokens: Annotated[int, Meta(ge=1, le=1 << 22)] = 0
    capture_sizes: Annotated[tuple[_Tokens, ...], Meta(min_length=1, max_length=128)] = ()

    def changed_by(self, changes: "Limits") -> "Limits":
        names = Limits.__struct_fields__
        return Limits(*(getattr(changes, name) or getattr(self, name) for name in names))
