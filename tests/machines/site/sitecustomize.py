"""Gives every Python process, and the vLLM in it, the machine that DESCRIBED_MACHINE names."""

import os
import sys
from importlib.machinery import PathFinder, SourceFileLoader
from unittest import mock

from tests.machines.nvml import MACHINES, answers

TRITON_DRIVER = "triton.backends.nvidia.driver"


class Described(SourceFileLoader):
    @classmethod
    def find_spec(cls, name, path, target=None):
        if name.rpartition(".")[2] not in ("pynvml", "cutlass_mla") and name != TRITON_DRIVER:
            return None
        spec = PathFinder.find_spec(name, path)
        spec.loader = cls(name, spec.origin)
        return spec

    def exec_module(self, module):
        if self.name.endswith("pynvml"):
            super().exec_module(module)
            vars(module).update(answers(module, [MACHINES[os.environ["DESCRIBED_MACHINE"]]]))
            return
        if self.name == TRITON_DRIVER:  # Or vLLM would put a placeholder in Triton's place.
            super().exec_module(module)
            module.CudaDriver.is_active = staticmethod(lambda: True)
            return
        # It counts the GPU's processors and allocates a workspace there, as it is imported.
        with mock.patch("torch.empty"), mock.patch("vllm.utils.platform_utils.num_compute_units"):
            super().exec_module(module)


sys.meta_path.insert(0, Described)
