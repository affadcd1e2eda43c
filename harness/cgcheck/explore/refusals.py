"""Tells a combination that cannot be checked from one that fails, and who else it holds for."""

import re
from collections.abc import Iterable, Iterator

from cgcheck.core.evidence import SETTING_UP, TOO_NOISY, Evidence
from cgcheck.core.features import COMPILERS
from cgcheck.explore.pair_record import Refusal
from cgcheck.explore.pairs import GRAPHS, Base

NOT_COMPILED = "the model does not support torch.compile"
_A_STATED_LIMIT = re.compile(
    r"(Value|NotImplemented|Assertion)Error: .* It came from vllm/\S+ in \w+: (raise|assert) "
)
_IN_WORDS = re.compile(r"[^.]*(\bsupport|not divisible| --\w)")
"""Once forwards run, most such exceptions are failures."""
_OF_THE_DRIVER = ("drafter", "compiler", "scheduler", "sleep")
"""The kinds of feature that leave a model and its cache as they are."""


def why_turned_down(first: Evidence, features: Iterable[str]) -> str:
    """Only as they start do a model and its cache say that they lack a feature."""
    added, failure = set(features), first.failure
    if first.facts:
        return NOT_COMPILED * bool(added & set(COMPILERS) and not first.facts.has_pieces)
    if not failure:
        return ""
    loading = failure.kind == "error" and (failure.exception or TOO_NOISY in failure.cause)
    worded = failure.during.startswith(SETTING_UP) or _IN_WORDS.match(failure.cause)
    stated = worded and _A_STATED_LIMIT.match(failure.cause)
    return failure.cause * bool(failure.kind == "refusal" or (added and (loading or stated)))


def for_the_same_model(refusal: Refusal, base: Base, bases: Iterable[Base]) -> Iterator[Refusal]:
    """Each of the others would start several engines to learn the same."""
    yield refusal
    if not refusal.added or set(refusal.added) & set(GRAPHS):
        return
    variants = [(name,) for name in COMPILERS] if refusal.why == NOT_COMPILED else [refusal.added]
    for other in (each for each in bases if _model_of(each) == _model_of(base)):
        takes = set(other.additions).issuperset
        yield from (Refusal(other.id, added, refusal.why) for added in variants if takes(added))


def _model_of(base: Base) -> tuple[object, dict[str, str]]:
    own = {kind: name for kind, name in base.own.items() if kind not in _OF_THE_DRIVER}
    return base.engine.setup.model, own
