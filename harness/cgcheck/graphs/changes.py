"""How the launches of a graph differ from those of the same step, captured afresh."""

import difflib
import re
import struct
from collections.abc import Callable, Iterator, Sequence

from cgcheck.core.evidence import LaunchChange
from cgcheck.graphs import Block, Launch

VARIANT = "the variant"
_MOST_ALIGNED = 400
_WORD = 8
_LEAST_FLOAT = 1e-7
_UPPER_HALVES_OF_ADDRESSES = range(1, 1 << 16)


def launch_changes(
    old: Sequence[Launch],
    fresh: Sequence[Launch],
    again: Sequence[Launch],
    is_address: Callable[[int], bool],
    stack: Sequence[Block] = (),
) -> tuple[LaunchChange, ...]:
    """`again` is a second fresh capture. What differs between the two fresh ones is noise."""
    if _names(again) != _names(fresh):
        again = fresh
    changes: list[LaunchChange] = []
    for tag, old_start, old_end, start, end in _aligned(_names(old), _names(fresh)):
        were, are = old[old_start:old_end], fresh[start:end]
        if tag == "equal":
            for launches in zip(were, are, again[start:end], strict=True):
                changes += _changed_values(*launches, is_address, stack)
        elif tag == "unaligned":
            changes.append(LaunchChange("count", captured=str(len(were)), fresh=str(len(are))))
        else:
            changes += [LaunchChange("missing", launch.name) for launch in are]
            changes += [LaunchChange("extra", launch.name) for launch in were]
    return tuple(dict.fromkeys(changes))


def old_values(old: bytes, fresh: bytes, is_address: Callable[[int], bool]) -> bytes:
    """The argument as it was, with the addresses that it has now."""
    words = ((old[at : at + _WORD], fresh[at : at + _WORD]) for at in range(0, len(fresh), _WORD))
    return b"".join(
        now if any(is_address(int.from_bytes(word, "little")) for word in (was, now)) else was
        for was, now in words
    )


def _aligned(old: list[str], fresh: list[str]) -> Sequence[tuple[str, int, int, int, int]]:
    """Aligning takes cubic time where kernels repeat, so long graphs are only counted."""
    if old == fresh or max(len(old), len(fresh)) > _MOST_ALIGNED:
        return [("equal" if old == fresh else "unaligned", 0, len(old), 0, len(fresh))]
    return difflib.SequenceMatcher(None, old, fresh, autojunk=False).get_opcodes()


def _names(launches: Sequence[Launch]) -> list[str]:
    return [launch.name for launch in launches]


def _changed_values(
    old: Launch,
    fresh: Launch,
    again: Launch,
    is_address: Callable[[int], bool],
    stack: Sequence[Block],
) -> Iterator[LaunchChange]:
    if old.frozen == fresh.frozen:
        return
    # In another variant of a kernel, the same bytes mean other things.
    raw = old.frozen.get(VARIANT) == fresh.frozen.get(VARIANT)
    were, are, confirmed = (_values(launch, raw) for launch in (old, fresh, again))
    for name in {**were, **are}:
        was, now = were.get(name, "absent"), are.get(name, "absent")
        steady = now == confirmed.get(name, "absent")
        # The bits of a float can look like an address in the heap, which may begin below 4 GiB.
        wide = len(fresh.frozen.get(name, bytes(_WORD))) >= _WORD
        if was != now and steady and not (isinstance(now, int) and wide and is_address(now)):
            if floats := _as_floats(was, now, stack):
                yield LaunchChange("float", old.name, name, *(f"{each:.8g}" for each in floats))
            else:
                yield LaunchChange("value", old.name, name, str(was), str(now))


def _as_floats(
    was: str | int, now: str | int, stack: Sequence[Block]
) -> tuple[float, float] | None:
    """The two values, if they are floats. A kernel's raw argument has no type, so its size tells.

    As a float, a count or a stride is tiny. Half of an address is not, so those are left out.
    """
    if isinstance(was, str) and isinstance(now, str):
        written = all(re.fullmatch(r"-?\d+(\.\d+(e-?\d+)?|e-\d+)", text) for text in (was, now))
        return (float(was), float(now)) if written else None
    if isinstance(was, str) or isinstance(now, str) or now >> 32 in _UPPER_HALVES_OF_ADDRESSES:
        return None
    halves = (struct.unpack("<2f", word.to_bytes(_WORD, "little")) for word in (was, now))
    changed = [pair for pair in zip(*halves, strict=True) if pair[0] != pair[1]]
    changed = [pair for pair in changed if not all(_is_left_from(stack, each) for each in pair)]
    usual = all(_LEAST_FLOAT < abs(each) < 1 / _LEAST_FLOAT for pair in changed for each in pair)
    return changed[0] if changed and usual else None


def _is_left_from(stack: Sequence[Block], value: float) -> bool:
    """Whether its bits are the lower half of an address in the host's stack.

    The padding after a field of 4 bytes keeps half of what the stack held before, and a fresh
    capture runs at another depth.
    """
    bits = int.from_bytes(struct.pack("<f", value), "little")
    return any((bits - block.address) % (1 << 32) < block.size for block in stack)


def _values(launch: Launch, raw: bool) -> dict[str, str | int]:
    values: dict[str, str | int] = {}
    for name, value in launch.frozen.items():
        if isinstance(value, str):
            values[name] = value
        elif raw:
            for start in range(0, len(value), _WORD):
                part = f"byte {start} of {name}" if len(value) > _WORD else name
                values[part] = int.from_bytes(value[start : start + _WORD], "little")
    return values
