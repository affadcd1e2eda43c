"""What the cases of an engine have shown about it."""

from collections.abc import Iterable

from msgspec.structs import replace

from cgcheck.checks.outputs import eager_tolerance, main_tolerance, solo_tolerance
from cgcheck.core.evidence import RUNNER, Evidence
from cgcheck.results.run import Address, EngineRecord


def rounded(value: float) -> float:
    return float(f"{value:.3g}")


def engine_record(engine: str, evidence: Evidence, patched: bool = False) -> EngineRecord | None:
    """From one case."""
    if not (facts := evidence.facts):
        return None
    seen = {
        (field.layer, field.name, step.dispatched, field.stayed, bool(field.read_by)): field
        for step in evidence.steps
        for field in step.fields
        if field.captured and field.live
    }
    addresses = [
        Address(layer, name, mode, hex(each.captured.address), hex(each.live.address), read)
        for (layer, name, mode, _, read), each in seen.items()
        if each.captured and each.live
    ]
    moving = {f"{each.field} of {each.layer}" for each in addresses if not each.stable}
    return EngineRecord(
        engine,
        facts.graph_support,
        facts.resolved_graphs,
        rounded(facts.noise or facts.solo_noise),
        rounded(main_tolerance(facts)),
        tuple(sorted({f"{each.field} of {each.layer}" for each in addresses} - moving)),
        tuple(sorted(moving)),
        rounded(eager_tolerance(facts)),
        rounded(solo_tolerance(facts)) or None,
        facts.no_reference,
        facts.ranks,
        facts.gpus or None,
        tuple(kernel for kernel in evidence.choices.kernels if kernel != "FP8"),
        most_telling(addresses),
        facts.overrides,
        any(step.id.role != "target" and "full" in step.replayed for step in evidence.steps),
        evidence.choices.builders,
        tuple(sorted(set(evidence.captures))),
        patched,
    )


def joined(earlier: EngineRecord, later: EngineRecord) -> EngineRecord:
    moving = {*earlier.moving, *later.moving}
    return replace(
        later,
        stable=tuple(sorted({*earlier.stable, *later.stable} - moving)),
        moving=tuple(sorted(moving)),
        addresses=most_telling([*earlier.addresses, *later.addresses]),
        drafter=earlier.drafter or later.drafter,
        captures=tuple(sorted({*earlier.captures, *later.captures})),
    )


def most_telling(addresses: Iterable[Address]) -> tuple[Address, ...]:
    """One for each field, in any layer. A read counts most, then a move, then a FULL graph."""
    ordered = sorted(
        addresses, key=lambda a: (a.read, not a.stable, a.mode == "full"), reverse=True
    )
    best = {(each.layer != RUNNER, each.field): each for each in reversed(ordered)}
    return tuple(best[key] for key in sorted(best))
