"""Gives every Python process, and the vLLM in it, the machine that DESCRIBED_MACHINE names."""

import os
import sys
from importlib.machinery import PathFinder, SourceFileLoader

from tests.machines.nvml import MACHINES, answers


class Described(SourceFileLoader):
    @classmethod
    def find_spec(cls, name, path, target=None):
        if name.rpartition(".")[2] != "pynvml":
            return None
        spec = PathFinder.find_spec(name, path)
        spec.loader = cls(name, spec.origin)
        return spec

    def exec_module(self, module):
        super().exec_module(module)
        vars(module).update(answers(module, [MACHINES[os.environ["DESCRIBED_MACHINE"]]]))


sys.meta_path.insert(0, Described)
