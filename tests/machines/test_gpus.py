"""Finding GPUs, cores and memory, and `cgcheck doctor`."""

import os
import re
import sysconfig

import pynvml
import pytest

from cgcheck.core.errors import BrokenRun
from cgcheck.planning import gpus, machine, readiness
from cgcheck.process import resources, variables
from tests.machines.nvml import GIB, MACHINES, answers

FIRST, SECOND = MACHINES["L4"], MACHINES["L4"]._replace(uuid="GPU-89ffffff-0000-0000-0000-0")
SLICE = MACHINES["H200 MIG"].slices[0]


@pytest.fixture
def having(monkeypatch):
    def install(*devices, visible=None):
        for name, function in answers(pynvml, devices).items():
            monkeypatch.setattr(pynvml, name, function)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        if visible is not None:
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)

    return install


@pytest.mark.parametrize(
    ("visible", "found"),
    [
        (None, ["0", "1"]),
        *((text, ["0"]) for text in ("0,", "0,-1", "0,-1,1", "0,7,1", " 0 ", "0,0")),
        *((text, []) for text in ("", "-1", "-1,0")),
        ("GPU-89f,0", [SECOND.uuid, "0"]),
    ],
)
def test_the_list_of_visible_devices_is_read_as_cuda_reads_it(having, visible, found):
    having(FIRST, SECOND, visible=visible)
    assert [gpu.id for gpu in gpus.visible_gpus()] == found


@pytest.mark.parametrize("visible", ["7", "GPU-89", "all", "MIG-0"])
def test_a_list_that_names_no_gpu_is_no_reason_to_emulate(having, visible):
    having(FIRST, SECOND, visible=visible)
    with pytest.raises(BrokenRun, match="names no one GPU"):
        gpus.visible_gpus()


@pytest.mark.parametrize("visible", [None, "0", SLICE.uuid, SLICE.uuid[:10]])
def test_a_slice_counts_with_its_own_memory(having, visible):
    having(MACHINES["H200 MIG"], visible=visible)
    (gpu,) = gpus.visible_gpus()
    assert (gpu.name, gpu.free_bytes) == (SLICE.name, 16 * GIB)


def test_unified_memory_is_counted_once_for_the_gpu_and_the_host(having, monkeypatch):
    having(MACHINES["GB10"])
    for module in (gpus, machine):
        monkeypatch.setattr(module, "free_host_bytes", lambda: 70 * GIB)
    monkeypatch.setattr(machine, "usable_cores", lambda: 20)
    assert machine.engines_that_fit(gpus.visible_gpus()) == 10


def test_a_gpu_with_a_broken_driver_is_an_error_and_no_reason_to_emulate(having, monkeypatch):
    def fail():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH)

    having()
    monkeypatch.setattr(pynvml, "nvmlInit", fail)
    monkeypatch.setattr(gpus, "_sign_of_a_gpu", lambda: "/dev/nvidia0")
    with pytest.raises(BrokenRun, match=r"present but unusable.*version mismatch"):
        gpus.visible_gpus()


def test_only_a_machine_without_any_gpu_is_emulated_unasked(having, monkeypatch, tmp_path):
    having()
    monkeypatch.setattr(gpus, "_sign_of_a_gpu", lambda: None)
    monkeypatch.setattr(gpus, "_AMD_COMPUTE", tmp_path / "kfd")
    assert gpus.visible_gpus() == ()
    (tmp_path / "kfd").touch()
    with pytest.raises(BrokenRun, match=r"AMD GPU.*--emulate"):
        gpus.visible_gpus()


V1 = {
    "own": "4:memory:/docker/1\n3:cpu,cpuacct:/docker/1\n0::/",
    "memory/memory.limit_in_bytes": 2 * GIB,
    "memory/memory.usage_in_bytes": 2 * GIB,
    "memory/memory.stat": f"inactive_file 0\ntotal_inactive_file {GIB}",
    "cpu/cpu.cfs_quota_us": 300000,
    "cpu/cpu.cfs_period_us": 100000,
    "cpu/docker/1/cpu.cfs_quota_us": -1,
}
NESTED_V2 = {
    "own": "0::/pod/job",
    "pod/memory.max": 3 * GIB,
    "pod/memory.current": 2 * GIB,
    "pod/cpu.max": "300000 100000",
    "pod/job/memory.max": "max",
    "pod/job/cpu.max": "max 100000",
}


@pytest.mark.parametrize("files", [V1, NESTED_V2])
def test_a_container_s_limits_count_wherever_they_are_set(files, monkeypatch, tmp_path):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(resources, "_CGROUPS", tmp_path)
    monkeypatch.setattr(resources, "_OWN", tmp_path / "own")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64))
    monkeypatch.delenv("MAX_JOBS", raising=False)
    assert (resources.usable_cores(), resources.free_host_bytes()) == (3, GIB)
    assert variables.engine_variables()["MAX_JOBS"] == "1"


def test_engines_find_the_environment_s_programs_and_keep_the_user_s_settings(monkeypatch):
    monkeypatch.setenv("PATH", "/usr/bin")
    monkeypatch.setenv("MAX_JOBS", "9")
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "backend:cudaMallocAsync,max_split_size_mb:64")
    given = variables.engine_variables()
    assert given["PATH"] == f"{sysconfig.get_path('scripts')}:/usr/bin" and given["MAX_JOBS"] == "9"
    assert given["PYTORCH_CUDA_ALLOC_CONF"] == "backend:native,max_split_size_mb:64"


def test_the_doctor_names_each_problem_with_its_remedy(having, monkeypatch, cgcheck, tmp_path):
    having(MACHINES["L4"]._replace(gib=2))
    monkeypatch.setattr(pynvml, "nvmlSystemGetCudaDriverVersion", lambda: 11080)
    monkeypatch.setattr(readiness, "_LEAST_DISK", 1 << 60)
    for name, value in {"CUDA_HOME": str(tmp_path), "PATH": str(tmp_path)}.items():
        monkeypatch.setenv(name, value)
    status, output = cgcheck("doctor")
    problems = {sign.topic for sign in readiness.signs(False) if sign.level == "problem"}
    assert problems >= {"GPU", "disk", "CUDA", "nvcc", "C compiler"} and "ninja" not in problems
    assert status == 3 and "-> install the CUDA toolkit" in output and "download-kernels" in output
    assert "nvidia-cuda-mps-control is not in PATH" in output and "MPS" not in problems


EXCLUSIVE = MACHINES["exclusive H100"]


def test_an_exclusive_gpu_takes_one_engine_at_a_time(having, cgcheck):
    having(EXCLUSIVE)
    (gpu,) = gpus.visible_gpus()
    assert (machine.engines_that_fit((gpu,)), gpu.shared_bytes) == (1, 0)
    assert re.search("warning +compute mode +EXCLUSIVE_PROCESS", cgcheck("doctor")[1])


@pytest.mark.parametrize(
    ("changes", "cause"),
    [({"pids": (77,)}, "EXCLUSIVE_PROCESS mode, and process 77"), ({"compute_mode": 2}, "PROHIB")],
)
def test_a_gpu_that_takes_no_more_processes_is_left_alone(having, cgcheck, changes, cause):
    having(taken := EXCLUSIVE._replace(**changes), EXCLUSIVE._replace(uuid=SECOND.uuid))
    assert [gpu.id for gpu in gpus.visible_gpus()] == ["1"]
    having(taken)
    for command in ("doctor", "backends"):
        status, output = cgcheck(command)
        assert status == 3 and cause in output


def test_the_doctor_asks_for_no_compiler_where_runs_are_emulated(cgcheck, monkeypatch):
    monkeypatch.setenv("CUDA_HOME", "/absent")
    status, output = cgcheck("doctor", "--emulate")
    assert status == 0 and output.endswith("Ready.\n")
