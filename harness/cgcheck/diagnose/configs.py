"""Edits of published configs: for fewer ranks, and for a drafter to fit a shrunk target."""

import re
from collections.abc import Mapping
from typing import Any

from cgcheck.core.ranks import OPTIONS, Ranks
from cgcheck.core.spec import merged
from cgcheck.core.user_model import heads_of_a_rank, text_key, text_of

_FEWEST = 2
_WIDTH = 256
_SHARED_WITH_AN_ASSISTANT = re.compile(r"_heads$|head_dim$|^vocab_size$|_token_id$")


def stated_ranks(given: Mapping[str, Any]) -> Ranks:
    return Ranks(**{kind: given.get(name, 1) for kind, name in OPTIONS.items()})


def fewest_ranks(ranks: Ranks) -> Ranks:
    """Two of each kind keep its collectives.

    cgcheck checks PCP only without DCP and DP, and pipeline stages only without PCP and DP.
    """
    tensor, decode, prefill, data, stages = (min(_FEWEST, getattr(ranks, k)) for k in OPTIONS)
    prefill = prefill if decode * data == 1 else 1
    return Ranks(tensor, min(decode, tensor), prefill, data, stages if prefill * data == 1 else 1)


def rank_options(ranks: Ranks) -> dict[str, int]:
    return {name: size for kind, name in OPTIONS.items() if (size := getattr(ranks, kind)) > 1}


def with_a_rank_s_heads(config: dict[str, Any], before: int, after: int) -> dict[str, Any]:
    """For `after` tensor-parallel ranks, each with the heads that one of `before` has."""
    changes = heads_of_a_rank(text_of(config), before, after)
    return merged(config, {key: changes} if (key := text_key(config)) else changes)


def fitted_drafter(drafter: dict[str, Any], target: dict[str, Any]) -> dict[str, Any]:
    """It keeps its layers and heads, and takes the shrunk target's hidden states and tokens."""
    text = text_of(target)
    if "backbone_hidden_size" in drafter:
        return _fitted_assistant(drafter, text)
    layers, vocabulary = text["num_hidden_layers"], text["vocab_size"]
    head = drafter.get("head_dim") or drafter["hidden_size"] // drafter["num_attention_heads"]
    fitted = {key: 0 if key.endswith("_token_id") else value for key, value in drafter.items()}
    fitted.pop("quantization_config", None)
    fitted.pop("auto_map", None)
    fitted |= {"head_dim": head, "intermediate_size": _WIDTH, "vocab_size": vocabulary}
    fitted["hidden_size"] = text["hidden_size"]
    of_the_target = {
        "draft_vocab_size": vocabulary,
        "target_hidden_size": text["hidden_size"],
        "num_target_layers": layers,
    }
    fitted |= {key: value for key, value in of_the_target.items() if key in drafter}
    # A parallel drafter counts the target's layers from their outputs, and EAGLE from their inputs.
    parallel = {"mask_token_id": 5, "target_layer_ids": [0, 1]}
    is_parallel = drafter.keys() & {"dflash_config", "target_layer_ids"}
    inputs = {"eagle_aux_hidden_state_layer_ids": [1, 2] if is_parallel else [0, 1, layers]}
    stated = {"eagle_config": inputs, "dflash_config": parallel, **parallel}
    return merged(fitted, inputs | {key: stated[key] for key in stated.keys() & drafter.keys()})


def _fitted_assistant(drafter: dict[str, Any], target: dict[str, Any]) -> dict[str, Any]:
    """Gemma 4's drafter attends to its target's KV cache, and so needs the same heads."""
    shared = {key: value for key, value in target.items() if _SHARED_WITH_AN_ASSISTANT.search(key)}
    own = {
        "text_config": shared | {"intermediate_size": _WIDTH},
        "backbone_hidden_size": target["hidden_size"],
        "use_ordered_embeddings": False,  # Its clusters need the whole vocabulary.
    }
    return merged({k: v for k, v in drafter.items() if not k.endswith("_token_id")}, own)
