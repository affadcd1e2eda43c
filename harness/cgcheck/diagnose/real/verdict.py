"""What `diagnose --real` says, on the terminal and in its results."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from cgcheck.checks.live import COMPILER
from cgcheck.core.deployment import Gap
from cgcheck.core.finding import ADDRESSES, KINDS, Finding
from cgcheck.core.known import KnownBug
from cgcheck.core.live import LiveFacts
from cgcheck.core.text import abridged, counted, printable
from cgcheck.diagnose.real.coverage import describe_coverage
from cgcheck.diagnose.real.traffic import LONGEST_CONTEXT
from cgcheck.diagnose.real.trial import Trial
from cgcheck.diagnose.verdict import Attempt, about_attempts, about_bugs, passing_line
from cgcheck.report.failure import describe_failure
from cgcheck.report.terminal import wrapped
from cgcheck.results.run import Case
from cgcheck.session.live.tally import describe_skips

_NEVER = ("what is wrong in a plain eager prefill too", "sampling")
_FINDINGS_SHOWN, _CASES_SHOWN, _LOG_LINES = 4, 3, 8
_EXCEPTION = re.compile(
    r"(?:^|\] |\) )((?:[\w.]*(?:Error|Exception)|(?:\w+\.)+[A-Z]\w+): .*)", re.MULTILINE
)
_GRAPH = "The CUDA graph is at fault"
_COMPILER = "torch.compile is at fault, and not the graph"
_NEITHER = "Neither the graph nor torch.compile is at fault"


def describe_server(facts: LiveFacts, workers: int) -> str:
    setup = facts.setup
    parts = [
        " and ".join(dict.fromkeys([facts.backend, *setup.also_runs])),
        "no graphs" if facts.graphs == "NONE" else f"{facts.graphs} graphs",
        {"none": "not compiled", "eager": "torch.compile", "inductor": "Inductor"}[setup.compiler],
        f"{setup.dtype}, cache {setup.options['kv_cache_dtype']}",
        counted(facts.drafts, "draft") if facts.drafts else "",
        "LoRA" if setup.adapters else "",
        counted(workers, "worker"),
    ]
    return ", ".join(filter(None, parts))


def describe_checks(trial: Trial) -> str:
    steps, compared = sum(report.steps for report in trial.reports), trial.compared
    counts = {
        "rerun without their graph": compared["graph"],
        "with the drafter rerun": compared["drafter"],
        "rerun without torch.compile": compared["compiler"],
        "compared with a request alone": compared["solo"],
    }
    of_all = " of all workers" if len(trial.reports) > 1 else ""
    parts = ", ".join(f"{count:,} {what}" for what, count in counts.items() if count)
    return f"{counted(steps, 'step')}{of_all}" + (f" ({parts})" if parts else "")


def not_checked(trial: Trial, gaps: Sequence[Gap]) -> Iterator[str]:
    yield from (gap.text for gap in gaps)
    yield from trial.run.not_checked if trial.run else ()
    yield from describe_skips(sum((report.skipped for report in trial.reports), Counter[str]()))
    if (facts := trial.facts) and (traffic := trial.traffic):
        yield from traffic.sender.unchecked.values()
        if facts.limits.max_model_len > LONGEST_CONTEXT:
            yield f"contexts above {LONGEST_CONTEXT:,} tokens"
        if facts.setup.adapters and len(traffic.sender.models) == 1:
            yield "steps with an adapter, since the line has no --lora-modules"
    yield from _NEVER


def culprit(
    findings: Sequence[Finding], attempts: Sequence[Attempt], facts: LiveFacts | None
) -> str:
    """`--enforce-eager` turns off both the graphs and the compiler, and so cannot tell."""
    if any(f.check == "bits" or f.kind in (*ADDRESSES, "capture-failed") for f in findings):
        return f"{_GRAPH}."
    if any(finding.field == COMPILER for finding in findings):
        return f"{_COMPILER}: the step is as wrong without its graph."
    if all(finding.kind == "wrong-mode" for finding in findings):
        return "No output was wrong, but a step has missed its graph."
    # The other findings show their cause only by the lines that pass.
    passed = attempts[-1].changes if attempts and attempts[-1].line else {}
    if "cudagraph_mode" in passed.get("compilation_config", {}):
        return f"{_GRAPH}, or what vLLM prepares for it: another graph mode passes."
    if "enforce_eager" in passed and facts:
        if facts.setup.compiler == "none":
            return f"{_GRAPH}, or what vLLM prepares for it: the line passes without graphs."
        if facts.graphs == "NONE" or any(map(_fails_without_graphs, attempts)):
            return f"{_COMPILER}: it also fails with the compiler alone."
    if any("enforce_eager" in each.changes and each.failed for each in attempts):
        return f"{_NEITHER}: it also fails with --enforce-eager."
    if "enforce_eager" not in passed and any(finding.check == "solo" for finding in findings):
        return f"{_NEITHER} in this step: its metadata is wrong, or what an earlier step has left."
    return "Whether the graph or torch.compile is at fault is not known."


def advice(trial: Trial, bugs: Sequence[KnownBug], attempts: Sequence[Attempt]) -> list[str]:
    if findings := trial.findings:
        affected = f"Your deployment is affected. {culprit(findings, attempts, trial.facts)}"
        named = about_bugs(bugs) or ["No known bug fits."]
        return [affected, *named, *about_attempts(attempts)]
    if why := trial.why_no_verdict:
        return [f"No verdict: {why}."]
    watch = "If the server still goes wrong, run it under `cgcheck watch --outputs`."
    return [f"No fault found in {describe_checks(trial)}.", watch]


def render(trial: Trial, unchecked: Sequence[str], advised: Sequence[str], passing: str) -> str:
    notes = []
    if facts := trial.facts:
        notes = [
            f"Server: {describe_server(facts, len(trial.reports))} ({facts.environment.text})."
        ]
    if trial.traffic and not trial.findings:
        notes += [*describe_coverage(trial.reports), f"Not checked: {'; '.join(unchecked)}."]
    blocks = ["\n".join(line for note in notes for line in wrapped(note))]
    blocks += [describe_failure(case, _FINDINGS_SHOWN) for case in _examples(trial.failures)]
    if not trial.failures and (trial.death or trial.problem):
        death = _describe_death(trial.death) if trial.death else []
        lines = (f"  | {abridged(printable(line), 300)}" for line in _telling_lines(trial.log))
        blocks.append("\n".join([*death, "From the server's log:", *lines]))
    blocks.append("\n".join(line for each in advised for line in wrapped(each)))
    return "\n\n".join(filter(None, [*blocks, *(passing_line(passing) if passing else ())]))


def _describe_death(death: Finding) -> list[str]:
    stack = (f"  | {printable(line)}" for line in death.log.splitlines())
    return [f"{death.step}: {death.kind}: {death.message}", *stack]


def _telling_lines(log: str) -> list[str]:
    """A server's last traceback only says that a worker has failed, so all exceptions are shown."""
    exceptions = list(dict.fromkeys(_EXCEPTION.findall(log)))
    return (exceptions or log.splitlines())[-_LOG_LINES:]


def _fails_without_graphs(attempt: Attempt) -> bool:
    mode = attempt.changes.get("compilation_config", {}).get("cudagraph_mode")
    return mode == "NONE" and attempt.failed


def _examples(failures: Sequence[Case]) -> list[Case]:
    """The earliest of each kind, causes first."""
    by_kind: dict[int, Case] = {}
    for case in sorted(failures, key=lambda c: c.findings[0].at.number if c.findings[0].at else 0):
        by_kind.setdefault(KINDS.index(case.findings[0].kind), case)
    return [case for _, case in sorted(by_kind.items())][:_CASES_SHOWN]
