"""Is each tensor that a graph reads still where and how the graph expects it?"""

from collections.abc import Iterator

from msgspec.structs import replace

from cgcheck.checks.describe import finding_at
from cgcheck.core.evidence import StepEvidence, TensorField, View
from cgcheck.core.finding import Finding, Kind

_DOUBT = " The address could also be a leftover in unset bytes of the kernel's arguments."


def moved_pointers(step: StepEvidence) -> Iterator[Finding]:
    """A graph keeps reading the address it captured, wherever the tensor lives now."""
    for field in step.fields:
        if field.read_by and field.captured and field.live and not field.stayed:
            message = (
                f"was at {field.captured.address:#x} at capture and is at "
                f"{field.live.address:#x} now. {_readers(field)} still reads the old address."
            )
            if field.still_equal:
                message += " The runner keeps the same values there."
            yield _finding("moved-pointer", step, field, message, hazard=field.still_equal)


def changed_layouts(step: StepEvidence) -> Iterator[Finding]:
    """A graph keeps the element type and the strides that it captured."""
    for field in step.fields:
        if not (field.read_by and field.captured):
            continue
        if field.live is None and not field.still_passed:
            now = "is not a tensor now"
        elif field.live and field.stayed and not _same_layout(field.captured, field.live):
            now = f"is {_layout(field.live)} now"
        else:
            continue
        message = (
            f"was {_layout(field.captured)} at capture and {now}. "
            f"{_readers(field)} still reads it as it was."
        )
        yield _finding("changed-layout", step, field, message)


def dangling_pointers(step: StepEvidence) -> Iterator[Finding]:
    """A graph keeps using memory that has gone back to the allocator."""
    for freed in step.freed:
        finding = finding_at(
            step,
            "dangling-pointer",
            f"kernel {freed.held_by} still uses an allocation of {freed.size:,} bytes at "
            f"{freed.address:#x}, which has been freed since the capture.",
            field=f"{freed.size:,} bytes of {freed.held_by}",
            captured=f"{freed.address:#x}",
        )
        yield _doubted(finding) if freed.doubtful else finding


def _doubted(finding: Finding) -> Finding:
    return replace(finding, message=finding.message + _DOUBT, hazard=True, doubtful=True)


def _same_layout(captured: View, live: View) -> bool:
    """Sizes may differ, since a builder hands out as much of a fixed buffer as a step needs."""
    if captured.dtype != live.dtype:
        return False
    if len(captured.shape) != len(live.shape):
        return _row_strides(captured) == _row_strides(live) or (_dense(captured) and _dense(live))
    # The stride of an axis with one element is arbitrary.
    return all(
        captured.stride[axis] == live.stride[axis]
        for axis in range(len(live.shape))
        if min(captured.shape[axis], live.shape[axis]) > 1
    )


def _row_strides(view: View) -> list[int]:
    return [stride for size, stride in zip(view.shape, view.stride, strict=True) if size > 1]


def _dense(view: View) -> bool:
    expected = 1
    for size, stride in reversed(list(zip(view.shape, view.stride, strict=True))):
        if size > 1 and stride != expected:
            return False
        expected *= size
    return True


def _layout(view: View) -> str:
    return f"{view.dtype}{list(view.shape)} with strides {list(view.stride)}"


def _readers(field: TensorField) -> str:
    others = len(field.read_by) - 1
    return f"Kernel {field.read_by[0]}" + (f" (and {others} more)" if others else "")


def _finding(
    kind: Kind, step: StepEvidence, field: TensorField, message: str, hazard: bool = False
) -> Finding:
    name = f"{field.name} of {field.layer}"
    was, now = (f"{view.address:#x}" if view else "" for view in (field.captured, field.live))
    finding = finding_at(step, kind, f"{name} {message}", field=name, captured=was, replayed=now)
    return _doubted(finding) if field.doubtful and not hazard else replace(finding, hazard=hazard)
