"""What the operator asked of the engine. Field names are SGLang's flags in snake case."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal, get_args, get_origin, get_type_hints

from lockstep.protocol.errors import SettingsError

MAX_DEPTH = 32
_MAX_TIER_SIZE = 10**6  # As a ratio or in GB.

_POSITIVE = (
    "context_length",
    "max_total_tokens",
    "max_running_requests",
    "chunked_prefill_size",
    "page_size",
    "cuda_graph_max_bs",
    "cpu_threads",
    "gpu_layers",
    "tp_size",
    "ep_size",
    "attn_cp_size",
    "attn_dp_size",
    "eplb_rebalance_num_iterations",
    "nnodes",
    "dist_timeout",
    "speculative_num_steps",
    "speculative_ngram_min_match",
    "speculative_ngram_max_match",
)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """`None` and "auto" are resolved once, at start-up, from the checkpoint and the device."""

    model_path: str
    tokenizer_path: str | None = None
    revision: str | None = None
    load_format: Literal["auto", "safetensors", "gguf", "dummy"] = "auto"
    json_model_override_args: dict[str, Any] = field(default_factory=dict)
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    kv_cache_dtype: Literal["auto", "bfloat16", "fp8_e4m3", "fp4_e2m1"] = "auto"
    quantization: Literal["none", "int8", "fp8", "mxfp4"] = "none"
    integer_experts: bool = False

    device: Literal["auto", "cuda", "cpu"] = "auto"
    kernel_backend: Literal["auto", "reference", "cuda", "cpu"] = "auto"
    cpu_threads: int | None = None
    cpu_simd: Literal["auto", "avx512", "avx2", "neon", "portable"] = "auto"
    disable_cuda_graph: bool = False
    cuda_graph_max_bs: int | None = None
    disable_overlap_schedule: bool = False

    tp_size: int = 1
    ep_size: int = 1
    attn_cp_size: int = 1
    attn_dp_size: int = 1
    enable_eplb: bool = False
    ep_num_redundant_experts: int = 0
    eplb_rebalance_num_iterations: int = 1000
    cp_strategy: Literal["zigzag", "interleave"] = "zigzag"
    nnodes: int = 1
    node_rank: int = 0
    dist_init_addr: str | None = None
    dist_backend: Literal["auto", "nccl", "gloo"] = "auto"
    dist_timeout: int = 1800
    base_gpu_id: int = 0
    disable_custom_all_reduce: bool = False
    disable_shared_experts_fusion: bool = False
    disable_fp8_activations: bool = False
    portable_gpu_kernels: bool = False
    fp8_format: Literal["auto", "e4m3fn", "e4m3fnuz"] = "auto"

    context_length: int | None = None
    max_total_tokens: int | None = None
    mem_fraction_static: float | None = None
    cpu_offload_gb: float | None = None  # GiB of each rank's experts. None is as many as do not fit on the GPU.
    cpu_moe_layers: int | None = None  # The first so many layers keep all their routed experts on the host; -1 is all.
    gpu_layers: int | None = None  # Only the last so many layers may have routed experts on the GPU.
    max_running_requests: int | None = None
    chunked_prefill_size: int | None = None
    page_size: int | None = None
    disable_radix_cache: bool = False
    disable_prefill_skipping: bool = False
    enable_return_routed_experts: bool = False
    enable_memory_saver: bool = False
    random_seed: int | None = None
    skip_self_check: bool = False

    enable_priority_scheduling: bool = False
    default_priority_value: int | None = None
    schedule_low_priority_values_first: bool = False
    priority_scheduling_preemption_threshold: int = 10
    disable_priority_preemption: bool = False
    abort_on_priority_when_disabled: bool = False

    enable_hierarchical_cache: bool = False
    hicache_ratio: float = 2.0  # The host's pages for each of the device's.
    hicache_size: float = 0.0  # GB for one rank's pages. Above 0 it takes the place of the ratio.
    hicache_storage_backend: str | None = None
    hicache_storage_path: str | None = None
    hicache_storage_size: float | None = None  # GB.

    speculative_algorithm: str = "AUTO"  # Or NONE, or a name in speculation/algorithms.py.
    speculative_draft_model_path: str | None = None
    speculative_num_steps: int | None = None  # Drafts per verify pass, for every algorithm.
    speculative_adaptive: bool = False  # The depth is chosen for each request and step, up to the above.
    speculative_ngram_min_match: int = 3
    speculative_ngram_max_match: int = 12

    def __post_init__(self) -> None:
        self._check_choices()
        self._check_counts()
        self._check_memory()
        self._check_tiers()
        self._check_speculation()
        self._check_ranks()
        self._check_data_parallelism()

    @property
    def world_size(self) -> int:
        """The number of ranks over all nodes, each of which is a process."""
        return self.tp_size

    @property
    def ranks_per_node(self) -> int:
        return self.world_size // self.nnodes

    @property
    def has_releasable_memory(self) -> bool:
        """Whether weights and cache are allocated so that they can be released. Host memory always can be."""
        return self.enable_memory_saver and self.device == "cuda"

    @property
    def ranks_per_dp_rank(self) -> int:
        """So many consecutive ranks hold the same requests."""
        return self.world_size // self.attn_dp_size

    @property
    def ep_size_per_dp_rank(self) -> int:
        """What is left of `ep_size` once the experts have been dealt to the DP ranks."""
        return self.ep_size // math.gcd(self.ep_size, self.attn_dp_size)

    @property
    def first_node(self) -> tuple[str, int]:
        """The host and port where the ranks meet. A single node uses any free port on loopback."""
        if self.nnodes == 1:
            return "127.0.0.1", 0
        return self._split_dist_init_addr()

    def _split_dist_init_addr(self) -> tuple[str, int]:
        host, _, port = (self.dist_init_addr or "").rpartition(":")
        if not host or not port.isdecimal() or not 0 < int(port) < 65536:
            raise SettingsError(f"--nnodes {self.nnodes} needs --dist-init-addr HOST:PORT, not {self.dist_init_addr!r}")
        return host.strip("[]"), int(port)

    def _check_choices(self) -> None:
        for name, hint in get_type_hints(Settings).items():
            value = getattr(self, name)
            if get_origin(hint) is Literal and value not in get_args(hint):
                raise SettingsError(f"{flag(name)} must be one of {', '.join(get_args(hint))}, not {value!r}")

    def _check_counts(self) -> None:
        for name in _POSITIVE:
            value = getattr(self, name)
            if value is not None and (type(value) is not int or value < 1):
                raise SettingsError(f"{flag(name)} must be a positive integer, not {value!r}")
        if self.priority_scheduling_preemption_threshold < 0:
            raise SettingsError("--priority-scheduling-preemption-threshold cannot be negative")

    def _check_memory(self) -> None:
        if self.mem_fraction_static is not None and not 0 < self.mem_fraction_static <= 1:
            raise SettingsError(f"--mem-fraction-static must be in (0, 1], not {self.mem_fraction_static}")
        if self.cpu_offload_gb is not None and not 0 <= self.cpu_offload_gb < math.inf:
            raise SettingsError(f"--cpu-offload-gb must be 0 or more, and finite, not {self.cpu_offload_gb}")
        if self.cpu_moe_layers is not None and self.cpu_moe_layers < -1:
            raise SettingsError(f"--cpu-moe-layers must be 0 or more, or -1 for all, not {self.cpu_moe_layers}")
        if self.dtype == "float32" and self.kv_cache_dtype != "auto":
            raise SettingsError(f"--dtype float32 rounds no cache: drop --kv-cache-dtype {self.kv_cache_dtype}")
        if self.dtype == "float32" and self.integer_experts:
            raise SettingsError("--dtype float32 rounds no inputs: drop --integer-experts")

    def _check_tiers(self) -> None:
        for name in ("hicache_ratio", "hicache_storage_size"):
            value = getattr(self, name)
            if value is not None and not 0 < value <= _MAX_TIER_SIZE:
                raise SettingsError(f"{flag(name)} must be above 0 and at most {_MAX_TIER_SIZE}, not {value}")
        if not 0 <= self.hicache_size <= _MAX_TIER_SIZE:
            raise SettingsError(f"--hicache-size must be from 0 to {_MAX_TIER_SIZE} GB, not {self.hicache_size}")
        if self.enable_hierarchical_cache and self.disable_radix_cache:
            raise SettingsError("--enable-hierarchical-cache extends the prefix cache: drop --disable-radix-cache")
        backend = self.hicache_storage_backend
        if backend not in (None, "file"):
            raise SettingsError(f"--hicache-storage-backend {backend} is not supported: only file is")
        if backend and not self.enable_hierarchical_cache:
            raise SettingsError("--hicache-storage-backend needs --enable-hierarchical-cache")
        for name in ("hicache_storage_path", "hicache_storage_size"):
            if getattr(self, name) is not None and not backend:
                raise SettingsError(f"{flag(name)} needs --hicache-storage-backend file")

    def _check_ranks(self) -> None:
        for name in ("ep_size", "attn_cp_size", "attn_dp_size", "nnodes"):
            if self.tp_size % getattr(self, name):
                raise SettingsError(f"{flag(name)} {getattr(self, name)} must divide --tp-size {self.tp_size}")
        if not 0 <= self.node_rank < self.nnodes:
            raise SettingsError(f"--node-rank must be from 0 to {self.nnodes - 1}, not {self.node_rank}")
        if self.base_gpu_id < 0:
            raise SettingsError(f"--base-gpu-id cannot be {self.base_gpu_id}")
        if self.nnodes > 1:
            self._split_dist_init_addr()

    def _check_data_parallelism(self) -> None:
        if self.ranks_per_dp_rank % self.attn_cp_size:
            raise SettingsError(
                f"--attn-cp-size {self.attn_cp_size} times --attn-dp-size {self.attn_dp_size} must divide "
                f"--tp-size {self.tp_size}"
            )
        if self.ep_num_redundant_experts < 0:
            raise SettingsError(f"--ep-num-redundant-experts cannot be {self.ep_num_redundant_experts}")
        for name in ("enable_eplb", "ep_num_redundant_experts"):
            if getattr(self, name) and self.attn_dp_size == 1:
                raise SettingsError(f"{flag(name)} needs --attn-dp-size: otherwise moving an expert would change bits")
        for name in ("cpu_offload_gb", "cpu_moe_layers", "gpu_layers"):
            if getattr(self, name) and self.attn_dp_size > 1:
                raise SettingsError(f"--attn-dp-size keeps every expert on a device: drop {flag(name)}")

    def _check_speculation(self) -> None:
        algorithm = self.speculative_algorithm
        draft_path = self.speculative_draft_model_path
        is_gguf = draft_path is not None and (draft_path.lower().endswith(".gguf") or ":" in draft_path)
        if draft_path is not None and (algorithm == "NONE" or (algorithm == "AUTO" and not is_gguf)):
            raise SettingsError("--speculative-draft-model-path needs --speculative-algorithm")
        if algorithm == "NGRAM" and draft_path is not None:
            raise SettingsError("--speculative-algorithm NGRAM has no weights: drop --speculative-draft-model-path")
        if algorithm == "STANDALONE" and draft_path is None:
            raise SettingsError("--speculative-algorithm STANDALONE needs --speculative-draft-model-path")
        if (self.speculative_num_steps or 0) > MAX_DEPTH:
            raise SettingsError(f"--speculative-num-steps is at most {MAX_DEPTH}, not {self.speculative_num_steps}")
        if self.speculative_ngram_min_match > self.speculative_ngram_max_match:
            raise SettingsError("--speculative-ngram-min-match is above --speculative-ngram-max-match")


def flag(name: str) -> str:
    """The command-line spelling of a field."""
    return "--" + name.replace("_", "-")
