"""A vLLM that repeats the secrets that it is given."""

import hashlib
import os
from pathlib import Path

from .catalogue import patch
from .tools import after, model_runner


def told(config):
    """The values alone, so that no name gives them away."""
    given = [config.model_config.hf_token, *config.additional_config.values()]
    return " ".join(str(each) for each in [*given, os.environ.get("HF_TOKEN")] if each)


@patch
def engine_prints_its_secrets():
    """Also leaves a digest of them in the file that TOLD names."""

    def tell(runner, _):
        print("The engine has", text := told(runner.vllm_config))
        with Path(os.environ["TOLD"]).open("a") as file:
            print(hashlib.sha256(text.encode()).hexdigest(), file=file)

    after(model_runner().GPUModelRunner, "load_model", tell)


@patch
def engine_raises_its_secrets():
    def fail(runner, _):
        raise ValueError(f"cannot log in with {told(runner.vllm_config)}")

    after(model_runner().GPUModelRunner, "capture_model", fail)
