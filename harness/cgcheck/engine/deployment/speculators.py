"""Has vLLM translate a drafter's config from the speculators format."""

from vllm.transformers_utils.configs.speculators.base import SpeculatorsConfig

from cgcheck.core.deployment import Speculators, Translated
from cgcheck.core.errors import BadInput


def translate(task: Speculators) -> Translated:
    config = task.config
    try:
        speculation = SpeculatorsConfig.extract_vllm_speculative_config(config)
        plain = SpeculatorsConfig.extract_transformers_pre_trained_config(config)
    except (KeyError, TypeError, ValueError) as error:
        raise BadInput(f"vLLM cannot read this config of the speculators format: {error}") from None
    return Translated(plain, speculation, config["speculators_config"]["verifier"]["name_or_path"])
