"""Gives a setup the config of its drafter, for the features that have one."""

from typing import Any

from msgspec.structs import replace

from cgcheck.core.errors import Misfit
from cgcheck.core.spec import Setup
from cgcheck.core.user_model import text_of

DRAFTS = 3


def _mtp_values(model: dict[str, Any]) -> list[Any]:
    return [n for key, n in text_of(model).items() if ("nextn" in key or "mtp" in key) and n]


def bounds_its_drafts(drafter: dict[str, Any]) -> bool:
    """It is made for a block of draft tokens, or has a layer for each. vLLM may refuse more."""
    return "block_size" in drafter or any(type(n) is int and n > 1 for n in _mtp_values(drafter))


def own_mtp_layers(setup: Setup, name: str) -> Setup:
    if not _mtp_values(setup.model):
        raise Misfit("the model has no MTP layer")
    return replace(setup, drafter=setup.model)


def small_drafter(setup: Setup, name: str) -> Setup:
    """One layer of a Llama, with the sizes of its target."""
    target = text_of(setup.model)
    if "head_dim" not in target or setup.fixed_backends or setup.sparse:
        raise Misfit(f"the attention of {name} could not run on this model's backend")
    shared = ["hidden_size", "vocab_size", "max_position_embeddings", "head_dim"]
    shared += ["num_attention_heads", "num_key_value_heads"]
    config = {key: target[key] for key in shared if key in target}
    config |= {"model_type": "llama", "num_hidden_layers": 1}
    config["intermediate_size"] = target.get("intermediate_size", 64)
    layers = target["num_hidden_layers"]
    own: dict[str, dict[str, Any]] = {
        "drafter": {},
        "eagle": {"architectures": ["EagleLlamaForCausalLM"]},
        "eagle3": {
            "architectures": ["Eagle3LlamaForCausalLM"],
            "draft_vocab_size": target["vocab_size"],
            "eagle_aux_hidden_state_layer_ids": [0, layers // 2, layers],
        },
        "dflash": {
            "architectures": ["DFlashDraftModel"],
            "model_type": "qwen3",
            "block_size": 1 + DRAFTS,
            "num_target_layers": layers,
            "dflash_config": {"mask_token_id": 5, "target_layer_ids": [0, layers - 1]},
        },
        "dspark": {
            "architectures": ["Qwen3DSparkModel"],
            "model_type": "qwen3",
            "block_size": DRAFTS,
            "num_target_layers": layers,
            "target_layer_ids": [0, layers - 1],
            "mask_token_id": 5,
            "markov_rank": 16,
        },
    }
    return replace(setup, drafter=config | own[name])


def assistant(setup: Setup, name: str) -> Setup:
    """Gemma 4's drafter has a layer for each kind of attention, and reads the target's KV cache."""
    if (target := text_of(setup.model)).get("model_type") != "gemma4_text":
        raise Misfit(f"only Gemma 4 has an {name}")
    kinds = list(dict.fromkeys(target["layer_types"]))
    text = target | {"layer_types": kinds, "num_hidden_layers": len(kinds)}
    text |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
    text |= {"num_kv_shared_layers": len(kinds), "enable_moe_block": False}
    own = {"model_type": "gemma4_assistant", "architectures": ["Gemma4AssistantForCausalLM"]}
    sizes = {"text_config": text, "backbone_hidden_size": target["hidden_size"]}
    return replace(setup, drafter=own | sizes)
