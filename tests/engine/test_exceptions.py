"""Whose fault an exception in an engine is."""

import pytest

from harness.engine.exceptions import raised


def caught(error):
    try:
        raise error
    except RuntimeError as thrown:
        return raised(thrown)


@pytest.mark.parametrize(
    "text",
    [
        "CUDA out of memory. Tried to allocate 80.00 MiB.",
        "CUDA error: out of memory",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
    ],
)
def test_a_full_gpu_is_the_machine_s_trouble_under_any_type_of_exception(text):
    assert caught(RuntimeError(text)).kind == "error"
    assert caught(RuntimeError("CUDA error: an illegal memory access")).kind != "error"
