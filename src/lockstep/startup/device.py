"""Choosing the device, its kernels and its transport, and placing a rank on it."""

import math
from dataclasses import replace
from importlib.util import find_spec
from typing import Literal

import torch

from lockstep.experts.numa import NumaPlace, node_of
from lockstep.experts.sharing import Cores
from lockstep.ops.cores import available_cores
from lockstep.protocol.errors import SettingsError
from lockstep.protocol.settings import Settings
from lockstep.startup.unusable_gpu import check_architecture, explain_unusable_gpu


def resolve_device(settings: Settings) -> Settings:
    device = _choose_device(settings)
    backend = device if settings.kernel_backend == "auto" else settings.kernel_backend
    if backend not in (device, "reference"):
        raise SettingsError(f"--kernel-backend {backend} does not run on --device {device}")
    if device == "cuda":
        _check_gpu(settings.base_gpu_id)
    if backend == "cuda" and find_spec("triton") is None:
        raise SettingsError("the GPU kernels need Triton, which is not installed: see docs/install.md")

    transport = settings.dist_backend
    if transport == "auto":
        transport = "nccl" if device == "cuda" else "gloo"
    if transport == "nccl" and device != "cuda":
        raise SettingsError("--dist-backend nccl needs GPUs")
    return replace(settings, device=device, kernel_backend=backend, dist_backend=transport)


def _choose_device(settings: Settings) -> Literal["cuda", "cpu"]:
    if settings.device != "auto":
        return settings.device
    if settings.kernel_backend in ("cuda", "cpu"):
        return settings.kernel_backend
    if torch.cuda.is_available():
        return "cuda"
    if reason := explain_unusable_gpu():
        raise SettingsError(f"{reason}. To run on the CPU instead, pass --device cpu")
    return "cpu"


def _check_gpu(index: int) -> None:
    if not torch.cuda.is_available():
        reason = explain_unusable_gpu() or "PyTorch finds no GPU"
        raise SettingsError(f"--device cuda was asked for, but {reason}")
    if index >= torch.cuda.device_count():
        raise SettingsError(f"--base-gpu-id {index}: there are {torch.cuda.device_count()} GPUs")
    if torch.version.cuda:
        check_architecture(torch.cuda.get_device_capability(index), torch.cuda.get_arch_list())


def limit_torch_threads(settings: Settings) -> None:
    """For a process of our own. PyTorch's threads spin after each op, on the cores that the CPU kernels need."""
    if resolve_device(settings).kernel_backend == "cpu":
        torch.set_num_threads(1)


def prepare_rank_process(settings: Settings) -> None:
    """What a rank's process does before it meets the others."""
    settings = resolve_device(settings)
    limit_torch_threads(settings)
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
    local_rank = rank % settings.ranks_per_node
    device = torch.device("cuda", settings.base_gpu_id + local_rank % num_gpus)
    return device, math.ceil(settings.ranks_per_node / num_gpus)


def choose_expert_cores(settings: Settings, device: torch.device) -> Cores:
    """For experts in host memory: this rank's share of the cores, less one for its step loop."""
    nodes = [node_of(place_rank(settings, rank)[0]) for rank in range(settings.ranks_per_node)]
    own_node = node_of(device)
    place = NumaPlace.choose(own_node, set(nodes))
    is_local = place.nodes == (own_node,) and len(set(nodes)) > 1
    num_sharers = nodes.count(own_node) if is_local else len(nodes)
    with place.for_new_threads():
        num_cores = available_cores() // num_sharers
    return Cores(settings.cpu_threads or max(num_cores - 1, 1), settings.cpu_simd, place)
