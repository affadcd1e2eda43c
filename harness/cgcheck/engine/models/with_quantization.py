"""A shrunk model with the quantization of its checkpoint, if this GPU has the kernels."""

import tempfile
import traceback
from pathlib import Path
from typing import Any

from vllm.platforms import current_platform

from cgcheck.core.errors import BadInput
from cgcheck.core.user_model import Quantized, text_key
from cgcheck.engine.models.folders import write_config
from cgcheck.engine.models.skeleton import Serving, Skeleton
from cgcheck.engine.models.weights.quantized import check_quantization

_KEY = "quantization_config"


def quantization_of(published: dict[str, Any]) -> Any:
    key = text_key(published)
    return published.get(_KEY) or (key and published[key].get(_KEY))


def with_quantization(
    published: dict[str, Any], shrunk: dict[str, Any], serving: Serving
) -> Quantized:
    """What raises here would fail its engines by no fault of their backends."""
    if not current_platform.is_cuda():
        raise BadInput("its kernels need a GPU")
    config = shrunk | {_KEY: quantization_of(published)}
    write_config(config, folder := Path(tempfile.mkdtemp(dir=serving.scratch)))
    try:
        skeleton = Skeleton(folder, serving)
    except Exception:  # Triton's kernel for experts lacks some formats. Marlin comes with vLLM too.
        traceback.print_exc()
        skeleton = Skeleton(folder, serving := serving._replace(moe_backend="marlin"))
    check_quantization(skeleton.module)
    skeleton.load_on_the_gpu()
    return Quantized(config, serving.moe_backend)
