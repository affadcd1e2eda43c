"""The multimodal model around a shrunk text model, if it takes the images that cgcheck draws."""

import tempfile
from pathlib import Path
from typing import Any

import torch
from vllm.model_executor.models import ModelRegistry, supports_multimodal
from vllm.multimodal import MULTIMODAL_REGISTRY

from cgcheck.core.errors import BadInput
from cgcheck.core.user_model import text_key
from cgcheck.engine.drive.images import embeddings, image_features
from cgcheck.engine.models.folders import write_config
from cgcheck.engine.models.language_model import stated_classes, without_weights
from cgcheck.engine.models.skeleton import Serving, Skeleton

_PLACEHOLDERS = ("image_token_id", "image_token_index")
_IMAGE_TOKENS = 4


def multimodal_class(published: dict[str, Any]) -> str | None:
    known = (name for name in stated_classes(published) if name in ModelRegistry.models)
    return next(
        (n for n in known if supports_multimodal(ModelRegistry.models[n].load_model_cls())), None
    )


def with_images(
    published: dict[str, Any], shrunk: dict[str, Any], vocabulary: int, serving: Serving
) -> dict[str, Any]:
    """Its config. What raises here would fail its engines by no fault of their backends."""
    whole = shrunk
    if (key := text_key(published)) and not text_key(shrunk):
        whole = without_weights(published) | {key: shrunk}
        whole.pop("auto_map", None)
    whole = whole | {"architectures": [multimodal_class(published)]}
    whole |= {key: vocabulary - 1 for key in _PLACEHOLDERS if key in whole}
    write_config(whole, folder := Path(tempfile.mkdtemp(dir=serving.scratch)))
    skeleton = Skeleton(folder, serving, with_weights=True, images=True)
    _try_an_image(skeleton.module, skeleton.config.model_config)
    return whole


@torch.inference_mode()
def _try_an_image(model: Any, config: Any) -> None:
    if "image" not in MULTIMODAL_REGISTRY.get_processing_info(config).supported_mm_limits:
        raise BadInput("vLLM takes none for it, or only with a processor's files")
    prompt = [0, *[config.get_vocab_size() - 1] * _IMAGE_TOKENS, 0]
    (image,) = image_features(config, prompt)
    tokens = torch.tensor(prompt)
    rows = [embeddings(model, image.data, tokens.device)]
    model.embed_input_ids(tokens, multimodal_embeddings=rows, is_multimodal=tokens > 0)
    if config.uses_mrope:
        positions, _ = model.get_mrope_input_positions(prompt, [image])
        if positions.shape[-1] != len(prompt):
            raise BadInput("its M-RoPE lays an image out in another way")
