"""Has vLLM translate the configs that are not in Transformers' format."""

import json
from typing import Any

from vllm.transformers_utils.configs.mistral import adapt_config_dict
from vllm.transformers_utils.configs.speculators.base import SpeculatorsConfig

from cgcheck.core.deployment import MistralParams, Speculators, Translated
from cgcheck.core.errors import BadInput

_MISTRAL_DEFAULTS = {"dtype": "bfloat16", "max_position_embeddings": 128_000}


def translate_speculators(task: Speculators) -> Translated:
    config = task.config
    try:
        speculation = SpeculatorsConfig.extract_vllm_speculative_config(config)
        plain = SpeculatorsConfig.extract_transformers_pre_trained_config(config)
    except (KeyError, TypeError, ValueError) as error:
        raise BadInput(f"vLLM cannot read this config of the speculators format: {error}") from None
    return Translated(plain, speculation, config["speculators_config"]["verifier"]["name_or_path"])


def translate_mistral(task: MistralParams) -> dict[str, Any]:
    """vLLM would take the type from the weights, and the length from another file."""
    try:
        config = adapt_config_dict(_MISTRAL_DEFAULTS | task.config, defaults={})
    except (KeyError, TypeError, ValueError, AssertionError) as error:
        raise BadInput(f"vLLM cannot read this params.json: {error!r}") from None
    values: dict[str, Any] = json.loads(config.to_json_string(use_diff=True))
    return values | {"model_type": config.model_type}
