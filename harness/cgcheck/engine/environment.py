"""The device and the versions that results are about."""

import platform
from importlib import metadata

from msgspec.structs import replace
from vllm.platforms import current_platform

import cgcheck
from cgcheck.core.survey import EMULATED, Environment

_PACKAGES = ("vllm", "torch", "triton", "flashinfer-python", "transformers")


def environment(emulated: bool) -> Environment:
    device = EMULATED if emulated else current_platform.get_device_name()
    installed = (next(iter(metadata.distributions(name=name)), None) for name in _PACKAGES)
    versions = [package.version if package else "" for package in installed]
    ours = {"python": platform.python_version(), "cgcheck": cgcheck.__version__}
    if not emulated:
        ours["capability"] = current_platform.get_device_capability().as_version_str()
    return replace(Environment(device, *versions), **ours)
