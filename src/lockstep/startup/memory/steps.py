"""What the largest steps take besides weights and cache, found by running them on tensors that have no storage."""

from dataclasses import dataclass

import torch

from lockstep.layers.indexer import MAX_UNSHARED_ROWS
from lockstep.layers.sublayer import MIN_PROJECTED_ROWS
from lockstep.ops.observed import ObservedOps
from lockstep.ops.reference import ReferenceOps
from lockstep.ops.workspace import WorkspaceBounds
from lockstep.parallel.layout import Layout
from lockstep.runner.caches import CacheLayout, Caches
from lockstep.runner.logprobs import DESCRIBED_ROWS
from lockstep.runner.runner import Runner
from lockstep.runner.shape import Shape
from lockstep.startup.declare import Models

_NO_STORAGE = torch.device("meta")
_GRAPH_BYTES_PER_OP = 8 << 10  # What the driver keeps for an op of a CUDA graph.
_RANKING_BYTES_PER_LOGIT = 40  # Top logprobs take several 64-bit copies of a row's logits.
_TEMPORARY_STATES = 2  # Float32 copies of each row's state that PyTorch makes between ops.


@dataclass(frozen=True, kw_only=True)
class StepMemory:
    scratch_bytes: int  # Each row's results, and the logits.
    lane_bytes: tuple[int, ...]  # The kernels' workspaces.
    group_buffers: tuple[dict[str, int], ...]  # For each of the layout's groups, the bytes of each buffer.
    graph_bytes: int
    temporary_bytes: int

    @property
    def workspace_bytes(self) -> int:
        return sum(self.lane_bytes)

    @property
    def communication_bytes(self) -> int:
        return sum(sum(sizes.values()) for sizes in self.group_buffers)

    @property
    def total_bytes(self) -> int:
        buffers = self.scratch_bytes + self.workspace_bytes + self.communication_bytes
        return buffers + self.graph_bytes + self.temporary_bytes


def measure_steps(models: Models, cache: CacheLayout, shape: Shape) -> StepMemory:
    """The models need not be loaded. Nothing is allocated, and no other rank is asked."""
    backend = models.settings.kernel_backend
    activation_dtype = torch.float32 if backend == "cpu" else cache.format.dtype
    expert_widths = [layer.first[0].n for plan in models.weight_plans for layer in plan.expert_layers]
    has_blocks = any(source.block_type for plan in models.weight_plans for source in plan.sources)
    has_blocks |= models.settings.integer_experts
    bounds = WorkspaceBounds(max(expert_widths, default=0), has_blocks=has_blocks)
    ops = ObservedOps(ReferenceOps(_NO_STORAGE, activation_dtype), bounds)
    layout = models.target.layout
    caches = Caches(cache, 1, shape.num_slots, shape.max_positions, _NO_STORAGE)
    runner = Runner(ops, layout, models.model, models.drafter, caches, models.draft.streams, shape)

    num_recorded_ops = 0
    for phase in runner.run_largest_steps():
        num_recorded_ops += bounds.num_ops * phase.num_recordings_when_warm
        for size in _sizes_before_sharing(layout):
            if size < phase.capacity:
                phase.run_unrecorded(size)
        bounds.num_ops = 0

    config = models.model.config
    ranking_bytes = DESCRIBED_ROWS * config.vocab_size * _RANKING_BYTES_PER_LOGIT
    return StepMemory(
        scratch_bytes=runner.buffer_bytes,
        lane_bytes=tuple(bounds.lane_bytes) if backend == "cuda" else (),
        group_buffers=tuple(group.pop_buffer_sizes(_NO_STORAGE) for group in layout.groups),
        graph_bytes=num_recorded_ops * _GRAPH_BYTES_PER_OP if backend == "cuda" else 0,
        temporary_bytes=max(ranking_bytes, _TEMPORARY_STATES * shape.max_rows * config.hidden_size * 4),
    )


def _sizes_before_sharing(layout: Layout) -> list[int]:
    """The largest steps in which every rank runs the indexer, or the input projections, on all rows.

    In a larger step each rank takes only its share of the rows, and so may need less memory.
    """
    return [] if layout.experts.is_alone else [MAX_UNSHARED_ROWS, MIN_PROJECTED_ROWS - 1]
