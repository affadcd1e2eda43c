"""Which mode vLLM promises for a step.

It is worked out from the configuration alone, so that a faulty dispatcher cannot bend it.
"""

import math

from harness.core.spec import EngineSpec, GraphConfig, GraphSupport, Mode, ReleaseRules, Setup
from harness.core.step import Role, Step

_NEWEST = ReleaseRules()


def promised_mode(
    engine: EngineSpec,
    support: GraphSupport,
    step: Step,
    role: Role = "target",
    rules: ReleaseRules = _NEWEST,
) -> Mode:
    graphs, setup = _lowered(engine, support), engine.setup
    largest, widest = max(setup.limits.capture_sizes), _widest_decode(setup, rules)
    if role == "later drafts":
        # Whatever the captured sizes, these have graphs up to max_num_seqs, or none at all.
        return "full" if "FULL" in graphs and widest else "eager"
    length = 1 + setup.drafts + (role == "first draft")
    # An idle step is one uniform decode.
    requests, tokens = len(step.queries) or 1, step.tokens or length
    uniform = step.uniform == length or not step.queries
    uniform &= rules.decodes_prompt_tokens or all(query.decode for query in step.queries)
    decode_graphs = graphs in ("FULL_AND_PIECEWISE", "FULL_DECODE_ONLY")
    if decode_graphs and uniform and requests <= widest and tokens <= _most_decoded(setup):
        return "full"
    if graphs in ("NONE", "FULL_DECODE_ONLY") or tokens > largest:
        return "eager"
    return "full" if graphs == "FULL" else "piecewise"


def why_unsupported(
    engine: EngineSpec, support: GraphSupport, step: Step, rules: ReleaseRules = _NEWEST
) -> str | None:
    """Why `step` is not promised the mode of a case that ends in it, if it is not."""
    mode = engine.mode_of(step)
    if promised_mode(engine, support, step, "target", rules) == mode:
        return None
    if promised_mode(engine, support, step) == mode:
        too_wide = len(step.queries) > _widest_decode(engine.setup, rules)
        batch = "this wide with these captured sizes" if too_wide else "with a prompt chunk"
        return f"this release of vLLM gives no decode graph to a batch {batch}"
    largest = max(engine.setup.limits.capture_sizes)
    if promised_mode(engine, "ALWAYS", step) != mode:
        return f"the last step has {step.tokens} tokens, and the largest graph takes {largest}"
    declared = f"AttentionCGSupport.{support}"
    return f"no {mode.upper()} graph for a {step.kind} batch: the builder declares {declared}"


def _lowered(engine: EngineSpec, support: GraphSupport) -> GraphConfig:
    """Only a compiled model has piecewise graphs to fall back on."""
    compiled = engine.setup.compiler != "none"
    if "FULL" not in engine.graphs:
        return engine.graphs
    if support == "NEVER" or (support == "UNIFORM_SINGLE_TOKEN_DECODE" and engine.setup.drafts):
        return "PIECEWISE" if compiled else "NONE"
    if engine.graphs == "FULL" and support != "ALWAYS":
        return "FULL_AND_PIECEWISE" if compiled else "FULL_DECODE_ONLY"
    return engine.graphs


def _widest_decode(setup: Setup, rules: ReleaseRules) -> int:
    """Each captured size is rounded up to whole requests, and dropped if it outgrows the rest."""
    length, sizes = 1 + setup.drafts, setup.limits.capture_sizes
    widths = (math.ceil(size / length) for size in sizes)
    seats = math.inf if rules.narrows_wide_graphs else setup.limits.max_num_seqs
    return max((n for n in widths if n * length <= max(sizes) and n <= seats), default=0)


def _most_decoded(setup: Setup) -> int:
    """The tokens of a decode graph. Those of the later drafts raise the bound for the first."""
    has_later_drafts = setup.drafter and setup.drafts > 1
    return max(*setup.limits.capture_sizes, setup.limits.max_num_seqs if has_later_drafts else 0)
