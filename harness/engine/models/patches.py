"""What cgcheck changes in Transformers before any model's code is imported."""

from typing import Any

from transformers import integrations

from harness.engine.patching import around

_CHOOSER = "use_kernel_func_from_hub_with_fallback"


def ignore_kernel_packages() -> None:
    """On a GPU, Transformers prefers fla, mamba_ssm and causal_conv1d wherever they are installed.

    vLLM's kernels descend from theirs, so a reference that ran them would share their faults.
    """
    if hasattr(integrations, _CHOOSER):

        @around(integrations, _CHOOSER)
        def choose(original: Any, function: str, *package: Any, **options: Any) -> Any:
            return original(function, "no kernel package")
