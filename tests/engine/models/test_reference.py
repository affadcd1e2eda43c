"""The reference runs long sequences in slices, which must change nothing but its memory."""

import sys

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from cgcheck.engine.drive.checkpoints import Checkpoints
from cgcheck.engine.models.folders import model_folder
from cgcheck.engine.models.patches import ignore_kernel_packages
from cgcheck.engine.models.reference import Reference
from cgcheck.engine.tensors import row_errors
from cgcheck.planning.matrix import read_matrix
from cgcheck.scenarios.tokens import Weights

MODELS = {row.setup.name: row.setup.model for row in read_matrix(emulated=False).entries}


@pytest.fixture
def folder(monkeypatch):
    """Its model has attention and Mamba2 layers. The patch of their code ends with the test."""
    code = sys.modules[transformers.GraniteMoeHybridModel.__module__]
    monkeypatch.setattr(code, "mamba2_chunk_scan", code.mamba2_chunk_scan)
    return model_folder(MODELS["mamba"])


class Largest(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.size = max(self.size, result.untyped_storage().nbytes())
        return result


def test_slices_give_the_rows_of_the_whole_in_less_memory(folder):
    tokens = torch.randint(512, (1, 2500), generator=torch.Generator().manual_seed(0))
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )
    with torch.no_grad(), Largest() as whole:
        expected = model.base_model(tokens, use_cache=False).last_hidden_state[0]
    reference = Reference(Checkpoints([folder]), torch.device("cpu"), 8192)
    with Largest() as sliced:
        rows = reference.hidden_states(tokens.tolist(), [Weights()] * len(tokens))
    assert row_errors(rows, expected).max() < 1e-4
    assert sliced.size < whole.size / 2


def test_it_is_plain_pytorch_whatever_transformers_would_take_from_the_hub(folder, monkeypatch):
    asked = []
    monkeypatch.setenv("USE_HUB_KERNELS", "1")
    monkeypatch.setattr(
        transformers.PreTrainedModel, "set_use_kernels", lambda _, use, *more: asked.append(use)
    )
    Reference(Checkpoints([folder]), torch.device("cpu"), 64)
    assert asked == [False]


def test_it_is_plain_pytorch_whatever_kernel_packages_are_installed(monkeypatch):
    name = "use_kernel_func_from_hub_with_fallback"
    monkeypatch.setattr(transformers.integrations, name, getattr(transformers.integrations, name))

    def chosen():
        return getattr(transformers.integrations, name)("mean", "statistics")(lambda data: "plain")

    assert chosen()([1, 3]) == 2
    ignore_kernel_packages()
    assert chosen()([1, 3]) == "plain"
