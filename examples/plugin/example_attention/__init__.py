"""An attention backend as a vLLM plugin. Nothing in it is written for cgcheck."""


def register() -> None:
    from vllm.v1.attention.backends.registry import register_backend

    register_backend("EXAMPLE_ATTN", "example_attention.backend.ExampleBackend")
