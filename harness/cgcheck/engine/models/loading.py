"""How vLLM gets a model: with Transformers' weights, or with weights drawn in its own layers."""

import json
from pathlib import Path
from typing import Any

import torch
import transformers
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)
from vllm.model_executor.model_loader import BaseModelLoader, register_model_loader
from vllm.model_executor.models import ModelRegistry
from vllm.transformers_utils.config import _CONFIG_REGISTRY

from cgcheck.core.user_model import text_key
from cgcheck.engine.models.folders import has_code
from cgcheck.engine.models.patches import do_without_a_processor
from cgcheck.engine.models.weights.draw import draw_for_vllm

DRAWN = "cgcheck"
_IMAGES = {"enable_mm_embeds": True, "skip_mm_profiling": True, "mm_processor_cache_gb": 0}


def model_arguments(folder: Path, images: bool = False) -> dict[str, Any]:
    """Those of vLLM's arguments that say what the model is. Without weights, they are drawn."""
    config = json.loads((folder / "config.json").read_text())
    for architecture in config["architectures"]:
        if known := ModelRegistry.models.get(architecture):
            known.load_model_cls()  # vLLM would only log why it cannot be imported.
    if not has_code(folder) and not is_known_type(kind := config["model_type"]):
        # Only its config needs the model's own code, and the file states the values.
        bare = type("BareConfig", (transformers.PretrainedConfig,), {"model_type": kind})
        _CONFIG_REGISTRY[kind] = bare
    arguments = {
        "model": str(folder),
        "trust_remote_code": has_code(folder),
        "skip_tokenizer_init": True,
    }
    if any(folder.glob("*.safetensors")):
        return arguments
    if text_key(config):
        do_without_a_processor()
    return (
        arguments
        | {"load_format": DRAWN, "language_model_only": True}
        | (_IMAGES if images or config.get("is_encoder_decoder") else {})
    )


def is_known_type(kind: str) -> bool:
    return kind in _CONFIG_REGISTRY or kind in transformers.CONFIG_MAPPING


def embedding_tables(model: Any) -> list[torch.Tensor]:
    embeds = (m for m in model.modules() if isinstance(m, VocabParallelEmbedding))
    tables = [module.weight for module in embeds if not isinstance(module, ParallelLMHead)]
    # Whisper has only PyTorch's tables, and Inkling a class of its own.
    others = (m.weight for m in model.modules() if _is_a_plain_table(m))
    return tables or [table for table in others if not table.is_meta]


def _is_a_plain_table(module: Any) -> bool:
    named_so = type(module).__name__.endswith("Embedding") and "weight" in module._parameters
    return named_so or isinstance(module, torch.nn.Embedding)


@register_model_loader(DRAWN)
class _DrawingLoader(BaseModelLoader):  # type: ignore[misc]
    """vLLM's dummy weights are near zero, which hides every attention error."""

    def download_model(self, model_config: Any) -> None:
        """There is nothing to fetch."""

    def load_weights(self, model: Any, model_config: Any) -> None:
        draw_for_vllm(model, model_config.hf_text_config, embedding_tables(model))
        for module in model.modules():
            # Pangu derives its sinks from weights here, at the end of its own `load_weights`.
            if hasattr(module, "post_weight_load"):
                module.post_weight_load()
            if hasattr(module, "materialize_inference_buffers"):  # So does LiLiCorr's head.
                weight = next(module.parameters())
                module.materialize_inference_buffers(weight.device, weight.dtype)
