"""A GPU that PyTorch cannot use is an error that says what to install, never a quiet run on the CPU."""

import pytest
import torch

from lockstep.protocol.errors import SettingsError
from lockstep.protocol.settings import Settings
from lockstep.startup import unusable_gpu
from lockstep.startup.device import resolve_device

OLD_DRIVER = "The NVIDIA driver on your system is too old (found version 12020)"
PCI = "sys/bus/pci/devices/0000:01:00.0"
NVIDIA = {"dev/nvidia0": ""}
AMD = {"dev/kfd": ""}
NO_DRIVER = {f"{PCI}/vendor": "0x10de\n", f"{PCI}/class": "0x030200\n"}


def nvidia_smi(output):
    return {"bin/nvidia-smi": f"#!/bin/sh\necho '{output}'\n"}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Makes a machine of the given files, with a build of PyTorch that finds no GPU."""

    def refuse():
        raise RuntimeError(f"{OLD_DRIVER}. Please update your GPU driver")

    def make(files, cuda=None, hip=None):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
            (tmp_path / name).chmod(0o755)
        monkeypatch.setattr(unusable_gpu, "_ROOT", tmp_path)
        monkeypatch.setenv("PATH", str(tmp_path / "bin"))
        for vendor in ("CUDA", "HIP", "ROCR"):
            monkeypatch.delenv(f"{vendor}_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setattr(torch.cuda, "init", refuse)
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.version, "hip", hip)

    return make


def device(**settings):
    return resolve_device(Settings(model_path="model", **settings)).device


@pytest.mark.parametrize(
    ("files", "build", "advice"),
    [
        (NVIDIA, {}, "is a CPU build. Install a CUDA build"),
        (nvidia_smi("GPU 0: NVIDIA H100"), {}, "is a CPU build. Install a CUDA build"),
        (nvidia_smi("Failed to initialize NVML: Driver/library version mismatch"), {"cuda": "13.0"}, "and reboot"),
        (NVIDIA, {"hip": "7.1"}, "is a ROCm build. Install a CUDA build"),
        (NVIDIA, {"cuda": "13.0"}, r"too old \(found version 12020\).* Install NVIDIA's driver 580 or newer"),
        (NO_DRIVER, {"cuda": "13.0"}, "without NVIDIA's driver"),
        (AMD, {}, "is a CPU build. Install a ROCm build"),
        (AMD, {"cuda": "13.0"}, "is a CUDA build. Install a ROCm build"),
        (AMD, {"hip": "7.1"}, "groups render and video"),
    ],
)
def test_an_unusable_gpu_is_an_error_unless_the_cpu_is_chosen(files, build, advice, machine, monkeypatch):
    machine(files, **build)
    for asked in ("auto", "cuda"):
        with pytest.raises(SettingsError, match=advice):
            device(device=asked)
    assert device(device="cpu") == device(kernel_backend="cpu") == "cpu"
    for hidden in ("", "-1"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", hidden)
        assert device() == "cpu"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "9")
    with pytest.raises(SettingsError, match="check CUDA_VISIBLE_DEVICES=9"):
        device()


@pytest.mark.parametrize(
    "files",
    [{}, nvidia_smi("No devices were found"), NO_DRIVER | {f"{PCI}/driver": ""}],
    ids=["nothing", "tools-only", "a-container-without-the-hosts-gpu"],
)
def test_a_machine_without_a_gpu_uses_its_cpu(files, machine):
    machine(files, cuda="13.0")
    assert device() == "cpu"


def test_a_build_for_other_generations_is_refused():
    built_for = ["sm_75", "sm_80", "sm_86", "sm_90a", "sm_100", "sm_120", "compute_120"]
    for capability in [(8, 9), (9, 0), (10, 3), (12, 0), (13, 0)]:
        unusable_gpu.check_architecture(capability, built_for)
    for capability in [(7, 0), (11, 0)]:
        with pytest.raises(SettingsError, match=f"the GPU is an sm_{capability[0]}0"):
            unusable_gpu.check_architecture(capability, built_for)
