"""Whose fault an exception in an engine is."""

from types import SimpleNamespace

import pytest
import torch
from vllm.config import SchedulerConfig

from cgcheck.engine.drive.drafter import Drafter
from cgcheck.engine.exceptions import raised
from cgcheck.engine.models.weights.sharpen import _mirror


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
    said = caught(RuntimeError(text))
    assert said.kind == "error" and said.out_of_memory
    assert caught(RuntimeError("CUDA error: an illegal memory access")).kind != "error"


@pytest.mark.parametrize(
    ("text", "remedy"),
    [
        ("[Errno 2] No such file or directory: 'ninja'", "cgcheck doctor"),
        ("Ninja build failed.\n/bin/sh: 1: /usr/local/cuda/bin/nvcc: not found", "cgcheck doctor"),
        ("Could not find nvcc and default cuda_home='/usr/local/cuda' doesn't exist", "doctor"),
        ("Artifact not found locally: a.cubin", "vllm download-kernels"),
        ("[Errno 28] No space left on device", "make room"),
    ],
)
def test_a_missing_tool_kernel_or_disk_is_not_the_backend_s_fault(text, remedy):
    said = caught(RuntimeError(text))
    assert said.kind == "error" and remedy in said.cause


class Layer:
    def __init__(self):
        raise NotImplementedError("no drafts")


class Model(Layer):
    def compute_logits(self):
        """vLLM knows a model that generates text by this."""


@pytest.mark.parametrize(("part", "kind"), [(Model, "refusal"), (Layer, None)])
def test_only_a_whole_model_may_turn_a_setup_down(part, kind):
    with pytest.raises(NotImplementedError) as thrown:
        part()
    assert raised(thrown.value).kind == kind


def test_a_slip_in_drawing_weights_is_cgcheck_s_own_and_no_refusal_of_vllm():
    with pytest.raises(RuntimeError) as slip:
        _mirror(torch.ones(4, 2, 3), torch.ones(1, 4, 3), slice(4), 1, 1)
    said = raised(slip.value)
    assert said.kind == "error" and "cgcheck cannot draw" in said.cause and not said.exception


def test_a_shape_that_cgcheck_s_own_sampler_does_not_expect_is_no_crash_of_vllm():
    drafter = SimpleNamespace(_sampling=None, _rows=torch.zeros(1, 1, 4))
    with pytest.raises(RuntimeError) as slip:
        Drafter._sample(drafter, None, torch.ones(1, 8), *[torch.tensor(0)] * 5)
    said = raised(slip.value)
    assert said.kind == "error" and "cgcheck does not fit this vLLM" in said.cause


def test_a_config_that_vllm_refuses_is_reported_with_its_cause():
    with pytest.raises(ValueError) as refusal:
        SchedulerConfig(64, False, max_num_batched_tokens=8, enable_chunked_prefill=False)
    assert "(8) is smaller than max_model_len (64)" in raised(refusal.value).cause
