"""Where the line's scheduler may split a prompt. The engine `twin` splits prompts anywhere."""

import math
from typing import NamedTuple

from msgspec.structs import replace

from cgcheck.core.deployment import Resolved
from cgcheck.core.user_model import ShrunkModel
from cgcheck.planning.assignment import fits
from cgcheck.planning.matrix import MatrixEntry
from cgcheck.scenarios.aligned import splits_inside_a_block, with_whole_blocks
from cgcheck.scenarios.scenario import Scenario
from cgcheck.session.session import Played


class Chunks(NamedTuple):
    """Of a line that splits prompts at the end of a block, if a block fits its steps."""

    spared: tuple[Scenario, ...]
    """The user's own scenarios, which are played as they are written."""

    def in_its_place(self, played: Played) -> Scenario | None:
        """The scenario that decides whether the line can meet this failure, if it takes another."""
        setup, scenario = played.planned.engine.setup, played.planned.scenario
        facts, limits = played.evidence.facts, setup.limits
        # An image ends a chunk wherever it begins.
        as_it_is = setup.vllm_scheduler or setup.images or scenario in self.spared
        if played.case.verdict != "fail" or not facts or as_it_is:
            return None
        block = min(facts.block_sizes)
        threshold = setup.options.get("long_prefill_token_threshold") or block
        if block > min(limits.max_num_batched_tokens, threshold):
            return None
        block = math.gcd(block, setup.options.get("prefix_match_unit") or block)
        if not splits_inside_a_block(scenario, limits, block):
            return None
        aligned = with_whole_blocks(scenario, limits, block)
        if not (aligned and fits([MatrixEntry(setup, ())], aligned)):
            return None
        return replace(aligned, name=f"{scenario.name} in whole blocks")


def chunks_of(resolved: Resolved, model: ShrunkModel, own: tuple[Scenario, ...]) -> Chunks | None:
    """Only a hybrid model has the same blocks with and without prefix caching."""
    aligns = resolved.aligns_chunks and resolved.lookahead == 1  # A lookahead moves a chunk's end.
    return Chunks(own) if aligns and model.recurrent and model.attends else None
