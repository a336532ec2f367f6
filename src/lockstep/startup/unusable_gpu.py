"""Why PyTorch cannot use a GPU that the machine has, and what to install."""

import os
import re
import subprocess
from collections.abc import Sequence
from pathlib import Path

import torch

from lockstep.protocol.errors import SettingsError

_ROOT = Path("/")
_NVIDIA_SMI_SECONDS = 15
_NVIDIA_VENDOR = "0x10de"
_DISPLAY_CLASS = "0x03"
_OLDEST_DRIVERS = {"12": 525, "13": 580}  # By CUDA's major version.
_VISIBILITY_VARIABLES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
_NONE_VISIBLE = ("", "-1", "NoDevFiles")  # The last is Slurm's, for a job without GPUs.
_GUIDE = "docs/install.md has the steps"


def explain_unusable_gpu() -> str | None:
    """For a PyTorch that finds no GPU. None if the machine has none, or if the operator has hidden them all."""
    visible = {name: os.environ[name] for name in _VISIBILITY_VARIABLES if name in os.environ}
    if any(value.strip() in _NONE_VISIBLE for value in visible.values()):
        return None
    if _has_nvidia_gpu():
        reason = _explain_nvidia()
    elif _has_nvidia_gpu_without_driver():
        reason = "this machine has an NVIDIA GPU without NVIDIA's driver. Install it, and a CUDA build of PyTorch"
    elif (_ROOT / "dev/kfd").exists():
        reason = _explain_amd()
    else:
        return None
    hints = "".join(f", and check {name}={value}" for name, value in visible.items())
    return f"{reason}{hints} ({_GUIDE})"


def check_architecture(capability: tuple[int, int], built_for: Sequence[str]) -> None:
    """`built_for` holds names such as sm_90 (machine code, for one generation) and compute_90 (for later ones too)."""
    for name in built_for:
        kind, major, minor = re.findall(r"([a-z]+)_(\d+)(\d)", name)[0]
        is_new_enough = capability >= (int(major), int(minor))
        if is_new_enough and (kind == "compute" or capability[0] == int(major)):
            return
    raise SettingsError(
        f"the GPU is an sm_{capability[0]}{capability[1]}, but PyTorch {torch.__version__} is built for "
        f"{', '.join(built_for)}. Install a build for this GPU ({_GUIDE}), or pass --device cpu"
    )


def _explain_nvidia() -> str:
    if not torch.version.cuda:
        return f"this machine has an NVIDIA GPU, and {_describe_build()}. Install a CUDA build of PyTorch 2.11"
    oldest = _OLDEST_DRIVERS.get(torch.version.cuda.split(".")[0])
    driver = f"NVIDIA's driver {oldest} or newer" if oldest else "a newer NVIDIA driver"
    return (
        f"PyTorch cannot use this machine's NVIDIA GPU ({_ask_torch()}). It is built for CUDA {torch.version.cuda}. "
        f"Install {driver} and reboot, or install a build of PyTorch for the driver's CUDA version"
    )


def _explain_amd() -> str:
    if not torch.version.hip:
        return f"this machine has an AMD GPU, and {_describe_build()}. Install a ROCm build of PyTorch 2.11"
    return (
        f"PyTorch cannot use this machine's AMD GPU ({_ask_torch()}). Install the amdgpu driver for ROCm "
        f"{torch.version.hip}, and join the groups render and video, which may open /dev/kfd and /dev/dri"
    )


def _describe_build() -> str:
    if torch.version.cuda:
        return f"PyTorch {torch.__version__} is a CUDA build"
    if torch.version.hip:
        return f"PyTorch {torch.__version__} is a ROCm build"
    return f"PyTorch {torch.__version__} is a CPU build"


def _ask_torch() -> str:
    """The first sentence of the error that PyTorch gives when it is made to try."""
    try:
        torch.cuda.init()
    except (RuntimeError, AssertionError) as error:
        return " ".join(str(error).split()).partition(". ")[0]
    return "it finds none"


def _has_nvidia_gpu() -> bool:
    """One that this process may use: a container or a job sees the host's other cards in /sys, but cannot open them."""
    if any(os.access(node, os.R_OK | os.W_OK) for node in _ROOT.glob("dev/nvidia[0-9]*")):
        return True
    try:  # Under WSL there are no such nodes, and elsewhere they may appear only at first use.
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, timeout=_NVIDIA_SMI_SECONDS)
    except OSError:
        return False
    except subprocess.TimeoutExpired:
        return True  # Only a driver with a card to talk to can hang.
    return listing.stdout.startswith(b"GPU ") or b"version mismatch" in listing.stdout + listing.stderr


def _has_nvidia_gpu_without_driver() -> bool:
    for device in _ROOT.glob("sys/bus/pci/devices/*"):
        is_nvidia = (device / "vendor").read_text().strip() == _NVIDIA_VENDOR
        if is_nvidia and (device / "class").read_text().startswith(_DISPLAY_CLASS):
            driver = device / "driver"
            if not driver.exists() or driver.resolve().name == "nouveau":
                return True
    return False
