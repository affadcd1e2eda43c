"""What a diagnosis says, on the terminal and in its results."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from cgcheck.bugs.records import BUGS
from cgcheck.core.deployment import Gap
from cgcheck.core.errors import Status
from cgcheck.core.known import KnownBug
from cgcheck.core.secrets import PLACEHOLDER
from cgcheck.core.text import counted, printable
from cgcheck.core.user_model import REAL
from cgcheck.diagnose.remedies import Remedy, describe
from cgcheck.diagnose.trial import Trial
from cgcheck.diagnose.twin import Twin
from cgcheck.report.failure import describe_failure
from cgcheck.report.terminal import wrapped
from cgcheck.session.session import Played

NONE_PASSED = "No single change passed."
INTERRUPTED = "No verdict: the diagnosis was interrupted."
_ALWAYS_LACKING = ("the real weights", "sampling", "media encoders that have no graphs")
_FINDINGS_SHOWN, _CAUSES_SHOWN = 4, 3


class Attempt(NamedTuple):
    changes: Remedy
    result: str
    line: str = ""
    """Only if it passed."""
    failed: bool = False
    """It ran, and had a finding."""


def status(trial: Trial, gaps: Sequence[Gap]) -> Status:
    if trial.having("fail"):
        return Status.FAILED
    return Status.BROKEN if why_no_verdict(trial, gaps) else Status.PASSED


def lacking_flags(gaps: Sequence[Gap]) -> list[str]:
    return list(dict.fromkeys(gap.flag for gap in gaps if gap.flag))


def graphs_replayed(trial: Trial) -> str:
    steps = Counter(mode for modes in trial.replays for mode in set(modes))
    kinds = (f"{mode.upper()} graphs in {counted(n, 'step')}" for mode, n in sorted(steps.items()))
    return f"replayed {' and '.join(kinds) or 'no CUDA graph'}"


def why_no_verdict(trial: Trial, gaps: Sequence[Gap]) -> str:
    """Of a twin that has not failed."""
    if errors := trial.having("error"):
        return f"{counted(len(errors), 'case')} of the twin could not run"
    if not trial.passed:
        return "no scenario fits the twin"
    if flags := lacking_flags(gaps):
        return f"your line has {', '.join(flags)}, and the twin does not"
    return "no scenario has a batch for the twin's graphs" if trial.missed_its_graphs else ""


def describe_twin(twin: Twin) -> str:
    engine, resolved = twin.engines[0], twin.resolved
    setup, sizes = engine.setup, engine.setup.limits.capture_sizes
    drafter = setup.speculation.get("method")
    drafts = counted(setup.drafts, "draft") + (f" from {drafter}" if drafter else "")
    parts = [
        "a pooling model" if setup.kind.pooling else "",
        "an encoder-decoder" if setup.kind.has_audio else "",
        " and ".join(dict.fromkeys([engine.backend, *setup.also_runs])),
        f"{engine.graphs} graphs up to {max(sizes)} tokens"
        if engine.graphs != "NONE"
        else "no graphs",
        {"none": "not compiled", "eager": "torch.compile", "inductor": "Inductor"}[setup.compiler],
        f"{setup.dtype}, cache {setup.options.get('kv_cache_dtype', 'auto')}",
        "quantized weights" if setup.quantized else "",
        drafts if setup.drafts else "",
        "LoRA" if any(each.setup.adapters for each in twin.engines) else "",
        "a vision tower" if any(each.setup.tower for each in twin.engines) else "",
        "a KV connector" if any(each.setup.has_connector for each in twin.engines) else "",
        "moving experts" if any(each.setup.balances_experts for each in twin.engines) else "",
        counted(setup.ranks.count, "rank"),
        "prefix caching" if resolved.prefix_caching else "",
        "async scheduling" if resolved.async_scheduling else "",
    ]
    return ", ".join(filter(None, parts))


def advice(
    trial: Trial,
    gaps: Sequence[Gap],
    bugs: Sequence[Sequence[KnownBug]],
    attempts: Sequence[Attempt],
    failing_file: str,
) -> list[str]:
    """`bugs` has those of each failure."""
    failures, cases = trial.having("fail"), len(trial.outcomes)
    if not failures and (why := why_no_verdict(trial, gaps)):
        passed = f"The twin passed {counted(cases, 'case')}, and {graphs_replayed(trial)}."
        return [f"No verdict: {why}.", *([passed] if trial.passed else []), f"Next: {REAL}"]
    if not failures:
        weaker = ", but the twin lacks parts of your deployment that could have one" if gaps else ""
        found = f"No fault found in {counted(cases, 'case')}{weaker}."
        return [
            f"{found} The twin {graphs_replayed(trial)}.",
            *_about_unreachable(trial),
            f"If your server still goes wrong: {REAL}",
        ]
    failing = f"{len(failures):,} of {counted(cases, 'case')}"
    lines = [f"Your deployment is affected: its twin fails {failing}."]
    lines.append(f"The twin {graphs_replayed(trial)}.")
    lines += about_bugs(bug for each in bugs for bug in each)
    if not all(bugs):
        unknown = counted(sum(not each for each in bugs), "failure")
        lines.append(
            f"No known bug fits {unknown}; {failing_file} beside the results repeats them."
        )
    return [*lines, *about_attempts(attempts)]


def _about_unreachable(trial: Trial) -> Iterator[str]:
    if names := sorted(set(trial.unreachable)):
        yield (
            f"{counted(len(names), 'scenario')} failed with a prompt that is split inside a block, "
            "and passed in whole blocks. Your scheduler splits prompts only between blocks, but "
            f"would not with --no-enable-prefix-caching. One of them is {names[0]!r}."
        )


def about_bugs(bugs: Iterable[KnownBug]) -> list[str]:
    titles = {bug.name: bug.title for bug in bugs}.items()
    return [
        f'This is a known bug: "{title}". See {BUGS / name / "README.md"}.'
        for name, title in titles
    ]


def about_attempts(attempts: Sequence[Attempt]) -> list[str]:
    lines = [f"With {describe(attempt.changes)}: {attempt.result}." for attempt in attempts]
    return [*lines, NONE_PASSED] if attempts and not attempts[-1].line else lines


def passing_line(line: str, *notes: str) -> list[str]:
    """Blocks of text. The line is never wrapped, so that it can be pasted."""
    blocks = ["\n".join(["This line passes:", *map(printable, line.split("\n"))]), *notes]
    if PLACEHOLDER.search(line):
        blocks.append("Its secrets are masked. Set those variables, or put the values back.")
    return blocks


def not_checked(gaps: Sequence[Gap]) -> tuple[str, ...]:
    return (*(gap.text for gap in gaps), *_ALWAYS_LACKING)


def render(
    twin: Twin, trial: Trial, gaps: Sequence[Gap], advised: Sequence[str], passing: str
) -> str:
    notes = [
        f"Twin: {describe_twin(twin)} ({twin.resolved.environment.text}).",
        f"Shrunk: {'; '.join(twin.changes) or 'nothing'}.",
        f"The verdict says nothing of: {'; '.join(not_checked(gaps))}.",
    ]
    blocks = ["\n".join(line for note in notes for line in wrapped(note))]
    examples = _examples(trial.having("fail") or trial.having("error"))
    blocks += [describe_failure(each.case, _FINDINGS_SHOWN) for each in examples]
    blocks.append("\n".join(line for each in advised for line in wrapped(each)))
    if passing:
        flags = ", ".join(lacking_flags(gaps))
        note = f"That was checked without {flags}, which the twin lacks. {REAL}"
        blocks += passing_line(passing, *([note] if flags else []))
    return "\n\n".join(blocks)


def _examples(outcomes: Sequence[Played]) -> list[Played]:
    """The smallest of each cause."""
    by_cause: dict[object, Played] = {}
    for each in sorted(
        outcomes, key=lambda each: sum(s.tokens for s in each.planned.scenario.steps)
    ):
        by_cause.setdefault(next((f.kind for f in each.case.findings), each.case.reason), each)
    return list(by_cause.values())[:_CAUSES_SHOWN]
