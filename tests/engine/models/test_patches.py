"""What cgcheck changes in how vLLM builds a model."""

from unittest import mock

import pytest
import torch
from torch.overrides import TorchFunctionMode
from vllm.model_executor.models import registry, utils

from cgcheck.engine.models.patches import inspect_models_here, let_absent_encoders_read_constants


class AskedDevice(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.tensor:
            self.device = (kwargs or {}).get("device")
        return function(*args, **kwargs or {})


@pytest.mark.parametrize(("targets", "device"), [(None, "cpu"), (torch.nn.Conv2d, None)])
def test_only_the_constants_of_a_part_that_is_left_out_move_to_the_host(targets, device):
    """The attention layers beside it would get cache scales that no GPU kernel can read."""
    with mock.patch.object(utils, "no_init_weights", utils.no_init_weights):
        let_absent_encoders_read_constants()
        building = utils.no_init_weights(torch.nn.Module(), lambda part: part, targets=targets)
        with AskedDevice() as asked, building:
            torch.tensor(1.0)
    assert asked.device == device


def test_a_drafter_s_class_is_inspected_without_a_new_interpreter(monkeypatch, tmp_path):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))
    monkeypatch.delattr(registry, "_run_in_subprocess")
    lazy = registry._LazyRegisteredModel
    monkeypatch.setattr(lazy, "inspect_model_cls", lazy.inspect_model_cls)
    inspect_models_here()
    info = registry.ModelRegistry.models["Eagle3LlamaForCausalLM"].inspect_model_cls()
    assert info.architecture == "Eagle3LlamaForCausalLM"
    assert not any(tmp_path.iterdir()), "the emulated platform must not speak for the user's"
