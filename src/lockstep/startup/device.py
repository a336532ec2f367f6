"""Choosing the device, its kernels and its transport, and placing a rank on it."""

from dataclasses import replace
from importlib.util import find_spec

import torch

from lockstep.protocol.errors import SettingsError
from lockstep.protocol.settings import Settings


def resolve_device(settings: Settings) -> Settings:
    device, backend, transport = settings.device, settings.kernel_backend, settings.dist_backend
    if device == "auto":
        device = "cuda" if backend == "cuda" or (backend != "cpu" and torch.cuda.is_available()) else "cpu"
    if backend == "auto":
        backend = device
    if transport == "auto":
        transport = "nccl" if device == "cuda" else "gloo"
    if backend not in (device, "reference"):
        raise SettingsError(f"--kernel-backend {backend} does not run on --device {device}")
    if device == "cuda" and not torch.cuda.is_available():
        raise SettingsError("--device cuda was asked for, but PyTorch finds no GPU")
    if backend == "cuda" and find_spec("triton") is None:
        raise SettingsError("the GPU kernels need Triton, which is not installed")
    if transport == "nccl" and device != "cuda":
        raise SettingsError("--dist-backend nccl needs GPUs")
    if device == "cuda" and settings.base_gpu_id >= torch.cuda.device_count():
        raise SettingsError(f"--base-gpu-id {settings.base_gpu_id}: there are {torch.cuda.device_count()} GPUs")
    return replace(settings, device=device, kernel_backend=backend, dist_backend=transport)


def limit_torch_threads(settings: Settings) -> None:
    """For a process of our own. PyTorch's threads spin after each op, on the cores that the CPU kernels need."""
    if resolve_device(settings).kernel_backend == "cpu":
        torch.set_num_threads(1)


def check_gpu_count(settings: Settings) -> None:
    num_wanted = settings.base_gpu_id + settings.ranks_per_node
    if settings.dist_backend == "nccl" and num_wanted > torch.cuda.device_count():
        raise SettingsError(
            f"--tp-size {settings.tp_size} needs {num_wanted} GPUs on this machine, which has "
            f"{torch.cuda.device_count()}; with --dist-backend gloo ranks can share one, slowly"
        )


def place_rank(settings: Settings, rank: int) -> tuple[torch.device, int]:
    """The rank's device, and how many ranks share its memory."""
    if settings.device == "cpu":
        return torch.device("cpu"), settings.ranks_per_node
    num_gpus = torch.cuda.device_count() - settings.base_gpu_id
    index = settings.base_gpu_id + rank % settings.ranks_per_node % num_gpus
    return torch.device("cuda", index), -(-settings.ranks_per_node // num_gpus)
