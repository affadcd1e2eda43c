"""Which mode vLLM promises for a step.

It is worked out from the configuration alone, so that a faulty dispatcher cannot bend it.
"""

import math
from collections.abc import Sequence

from cgcheck.core.spec import (
    DrafterShape,
    EngineSpec,
    GraphConfig,
    GraphSupport,
    Mode,
    ReleaseRules,
    Setup,
)
from cgcheck.core.step import Role, Step

_NEWEST, _DRAFT_MODEL = ReleaseRules(), DrafterShape()


def promised_mode(
    engine: EngineSpec,
    support: GraphSupport,
    batches: Sequence[Step],
    role: Role = "target",
    rules: ReleaseRules = _NEWEST,
    drafter: DrafterShape = _DRAFT_MODEL,
    has_pieces: bool = True,
) -> Mode:
    """Of a step with a batch for each data-parallel rank. All pad to the largest."""
    graphs, setup = _dispatching(engine, support), engine.setup
    queries = [query for batch in batches for query in batch.queries]
    largest, widest = max(setup.limits.capture_sizes), _widest_decode(setup, rules)
    if role == "later drafts":
        # Whatever the captured sizes, these have graphs up to max_num_seqs, or none at all.
        return "full" if "FULL" in graphs and widest else "eager"
    # An idle step is one uniform decode with all drafts.
    requests = max(len(batch.queries) or 1 for batch in batches)
    requests = math.ceil(requests / setup.ranks.prefill_context)
    most = _most_decoded(setup, widest, drafter)
    if role == "parallel drafts":
        able = "FULL" in graphs and drafter.graph_support in ("UNIFORM_BATCH", "ALWAYS")
        fits = requests <= widest and requests * drafter.parallel_tokens <= most
        return "full" if able and fits else "eager"
    extra = drafter.extra_tokens * (role == "first draft")
    idle = 1 + setup.drafts + extra
    tokens = max(_rows(batch, setup.ranks.prefill_context) or idle for batch in batches)
    length, *others = {(batch.uniform or 0) if batch.queries else idle for batch in batches}
    uniform = not others and requests <= min(widest, setup.decode_widths.get(length - extra, 0))
    if not rules.decodes_prompt_tokens or setup.ranks.prefill_context > 1:
        uniform &= all(query.decode and not query.placeholders for query in queries)
    if setup.verifies_adaptively:  # Its decode graphs go by tokens, however they are shared out.
        uniform = all(query.runs_as_decode for query in queries)
        most = min(widest * (1 + setup.drafts), setup.limits.max_num_batched_tokens)
    # A dummy batch takes the padding of the model's graph for its own.
    dummy = extra and not all(batch.queries for batch in batches)
    if graphs in ("FULL_AND_PIECEWISE", "FULL_DECODE_ONLY") and uniform:
        widths = (math.ceil(size / (1 + setup.drafts)) for size in setup.limits.capture_sizes)
        width = min([widest, setup.limits.max_num_seqs, *(n for n in widths if n >= requests)])
        tokens = width * idle if dummy else tokens
        if tokens <= most:
            return "full"
    elif dummy:
        own = max(b.tokens - extra * len(b.queries) or 1 + setup.drafts for b in batches)
        padded = min((size for size in setup.limits.capture_sizes if size >= own), default=own)
        dummies = min(padded, setup.limits.max_num_seqs) if graphs == "FULL" else 1
        tokens = max(tokens, padded + extra * dummies)
    if graphs in ("NONE", "FULL_DECODE_ONLY") or tokens > largest:
        return "eager"
    # A compiled piece cannot choose among the modules of MTP.
    has_pieces &= role == "target" or drafter.lookahead == 1 or setup.compiler == "none"
    return "full" if graphs == "FULL" else "piecewise" if has_pieces else "eager"


def why_unsupported(
    engine: EngineSpec, support: GraphSupport, last: Sequence[Step], rules: ReleaseRules = _NEWEST
) -> str | None:
    """Why these batches are not promised the mode of a case that ends in them, if they are not."""
    mode, step = engine.mode_of(*last), max(last, key=lambda batch: batch.tokens)
    if promised_mode(engine, support, last, "target", rules) == mode:
        return None
    if promised_mode(engine, support, last) == mode:
        too_wide = len(step.queries) > _widest_decode(engine.setup, rules)
        batch = "this wide with these captured sizes" if too_wide else "with a prompt chunk"
        return f"this release of vLLM gives no decode graph to a batch {batch}"
    largest = max(engine.setup.limits.capture_sizes)
    if promised_mode(engine, "ALWAYS", last) != mode:
        return f"the last step has {step.tokens} tokens, and the largest graph takes {largest}"
    declared = f"AttentionCGSupport.{support}"
    return f"no {mode.upper()} graph for a {step.kind} batch: the builder declares {declared}"


def _rows(batch: Step, ranks: int) -> int:
    """Those of the busiest rank under prefill context parallelism.

    The ranks take turns at decodes. A prompt is cut in twice as many chunks, paired from its ends.
    """
    if ranks == 1:
        return batch.tokens
    decodes = sum(query.decode for query in batch.queries)
    rows = [len(range(rank, decodes, ranks)) for rank in range(ranks)]
    for count in (query.count for query in batch.queries if not query.decode):
        size = math.ceil(count / (2 * ranks))
        for chunk, start in enumerate(range(0, count, size)):
            rows[min(chunk, 2 * ranks - 1 - chunk)] += min(size, count - start)
    return max(rows)


def _dispatching(engine: EngineSpec, support: GraphSupport) -> GraphConfig:
    """A forced mode can use only the graphs that the engine has."""
    graphs = _lowered(engine, support)
    if not engine.forced:
        return graphs
    return engine.graphs_in_use if "PIECEWISE" in graphs else "NONE"


def _lowered(engine: EngineSpec, support: GraphSupport) -> GraphConfig:
    """Only a compiled model has piecewise graphs to fall back on."""
    compiled = engine.setup.compiler != "none"
    if "FULL" not in engine.graphs:
        return engine.graphs
    if engine.setup.verifies_adaptively and engine.graphs == "FULL":
        return "FULL_AND_PIECEWISE" if compiled else "FULL_DECODE_ONLY"
    if support == "NEVER" or (support == "UNIFORM_SINGLE_TOKEN_DECODE" and engine.setup.drafts):
        return "PIECEWISE" if compiled else "NONE"
    if engine.graphs == "FULL" and support != "ALWAYS":
        return "FULL_AND_PIECEWISE" if compiled else "FULL_DECODE_ONLY"
    return engine.graphs


def _widest_decode(setup: Setup, rules: ReleaseRules) -> int:
    """Each captured size is rounded up to whole requests, and dropped if it outgrows the rest."""
    sizes = setup.limits.capture_sizes
    shapes = ((math.ceil(size / q), q) for size in sizes for q in setup.decode_widths)
    seats = math.inf if rules.narrows_wide_graphs else setup.limits.max_num_seqs
    return max((n for n, q in shapes if n * q <= max(sizes) and n <= seats), default=0)


def _most_decoded(setup: Setup, widest: int, drafter: DrafterShape) -> int:
    """The tokens of a decode graph. Those of the later drafts raise the bound for the first."""
    limits = setup.limits
    has_later_drafts = setup.drafter and setup.drafts > 1 and "later drafts" in drafter.roles
    decodes = (min(widest, width) * length for length, width in setup.decode_widths.items())
    return max(*limits.capture_sizes, *decodes, limits.max_num_seqs if has_later_drafts else 0)
