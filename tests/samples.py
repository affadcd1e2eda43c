"""Small made-up inputs for the parts of cgcheck that are pure functions."""

from msgspec.structs import replace

from cgcheck.bugs.excuses import KnownBugs
from cgcheck.bugs.installed import InstalledVllm
from cgcheck.core.evidence import (
    EngineFacts,
    Evidence,
    Inspection,
    RowError,
    StepEvidence,
    TensorField,
    View,
)
from cgcheck.core.finding import Finding
from cgcheck.core.known import KnownBug, Trigger
from cgcheck.core.limits import Limits
from cgcheck.core.spec import EngineSpec, Setup
from cgcheck.core.step import StepId
from cgcheck.core.survey import Environment
from cgcheck.planning.planned_case import PlannedCase
from cgcheck.results.run import Case, Run, write_run
from cgcheck.scenarios.scenario import short_form

LIMITS = Limits(8, 64, 128, 512, (1, 2, 4, 8, 16))
FACTS = EngineFacts("ALWAYS", "FULL", noise=0.01, eager_noise=0.015, backends={"layer 0": "ANY"})
MOVED = Finding(
    "moved-pointer",
    "seq_lens of layer 0 moved.",
    "step 1 of 1: 3q1s9",
    field="seq_lens of layer 0",
    captured="0x1000",
    replayed="0x2000",
)


def engine(graphs="FULL", backend="ANY"):
    return EngineSpec(backend, Setup("llama", {}, "bfloat16", LIMITS, {}), graphs)


def planned(batch="3q1s9", graphs="FULL"):
    return PlannedCase(engine(graphs), short_form(None, batch.split(",")), None)


def view(address=0x1000, shape=(4,), stride=(1,), dtype="int32"):
    return View(address, shape, stride, dtype)


def inspection(**changes):
    return replace(Inspection(audited=True, poisoned=True, bits_compared=True), **changes)


def step(batch="3q1s9", **changes):
    rows = (RowError(0, 8, 0.004),)
    subject = short_form(None, [batch]).steps[0]
    fields = (TensorField("layer 0", "seq_lens", view(), view(), ("kernel",)),)
    healthy = StepEvidence(StepId(1, 1), subject, "full", ("full",), 4, 4, fields, rows, rows)
    return replace(healthy, **{"inspection": inspection(), "repeat_replayed": ()} | changes)


def evidence(**changes):
    return Evidence(FACTS, [step(**changes)])


def case(name="a", verdict="pass", backend="ANY", mode="full", **changes):
    findings = (MOVED,) if verdict in ("fail", "known") else ()
    made = Case(f"{backend}/llama/{mode}/{name}", backend, mode, "decode", True, verdict, findings)
    return replace(made, **changes)


def run(*cases, device="NVIDIA H100", **changes):
    environment = Environment(device, vllm="0.35.0", torch="2.11.0")
    return replace(Run(format=1, environment=environment, cases=list(cases)), **changes)


def saved(folder, result):
    write_run(folder, result)
    return folder


def bug(*findings, name="mine", **keys):
    """A user's entry for the backend of `engine`. Its keys are those of a bug or of a trigger."""
    own = {key: keys.pop(key) for key in KnownBug.__struct_fields__ if key in keys}
    return KnownBug(name, "It moves.", (Trigger(findings, **{"backend": "any"} | keys),), **own)


def known(*bugs, vllm="0.35.0", capability="9.0", package="/nowhere/vllm", **more):
    environment = Environment("a GPU", vllm, capability=capability, **more)
    return KnownBugs(bugs, InstalledVllm(environment, str(package)))
