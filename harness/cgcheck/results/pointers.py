"""pointers.jsonl: the address of each metadata tensor in each step."""

import msgspec

from cgcheck.core.evidence import Evidence, View


def pointer_lines(case: str, evidence: Evidence) -> bytes:
    """A line for each tensor of each step, whether or not it moved."""
    return msgspec.json.Encoder().encode_lines(
        {"case": case, "step": step.id.label, "layer": field.layer, "field": field.name}
        | {"captured": _address(field.captured), "replayed": _address(field.live)}
        | {"shape": view.shape, "stride": view.stride, "dtype": view.dtype}
        | {"read": bool(field.read_by)}
        | ({} if step.id.rank is None else {"rank": step.id.rank})
        for step in evidence.steps
        for field in step.fields
        if (view := field.live or field.captured)
    )


def case_of(line: bytes) -> bytes:
    return line.removeprefix(b'{"case":"').partition(b'"')[0]


def _address(view: View | None) -> str | None:
    return f"{view.address:#x}" if view else None
