"""What a trainer may ask of a running engine, and what the engine tells of its weights. See docs/rollouts.md."""

from typing import Annotated, Literal, NamedTuple

from msgspec import Meta, Struct

DEFAULT_GROUP = "weight_update_group"

Name = Annotated[str, Meta(min_length=1, max_length=256)]
ModelPath = Annotated[str, Meta(min_length=1, max_length=4096)]
Count = Annotated[int, Meta(ge=0, lt=2**31)]
Port = Annotated[int, Meta(ge=1, le=65535)]
Backend = Literal["nccl", "gloo"]
LoadFormat = Literal["auto", "safetensors", "gguf"]
MemoryTag = Literal["weights", "kv_cache", "cuda_graph"]
Selector = Literal["all", "target", "draft"]


class _Operation(Struct, frozen=True, tag=True):
    pass


class Pause(_Operation, frozen=True):
    retract: bool  # Otherwise running sequences keep their pages.


class Continue(_Operation, frozen=True):
    pass


class SetVersion(_Operation, frozen=True):
    version: Name


class UpdateFromDisk(_Operation, frozen=True):
    model_path: ModelPath
    load_format: LoadFormat = "auto"
    draft_model_path: ModelPath | None = None  # For a drafter that has a checkpoint of its own.
    version: Name | None = None


class JoinGroup(_Operation, frozen=True):
    """The engine's rank r becomes rank `rank_offset + r` of a group whose rank 0 is the trainer."""

    name: Name
    host: Name
    port: Port
    rank_offset: Count
    world_size: Count
    backend: Backend


class LeaveGroup(_Operation, frozen=True):
    name: str


class BeginUpdate(_Operation, frozen=True):
    selector: Selector = "all"


class TensorSpec(Struct, frozen=True, array_like=True):
    name: str  # As in the checkpoint.
    dtype: str  # As PyTorch names it, such as "bfloat16".
    shape: tuple[Count, ...]


class ReceiveBucket(_Operation, frozen=True):
    group: str
    tensors: list[TensorSpec]
    is_flattened: bool = False  # They come end to end in one broadcast, and not in one each.
    version: Name | None = None


class EndUpdate(_Operation, frozen=True):
    is_implied: bool = False  # By `Continue`. The trainer has then not said that it sent everything.


class AbandonUpdate(_Operation, frozen=True):
    """Rank 0 has noticed that the trainer is gone."""


class ReleaseMemory(_Operation, frozen=True):
    tags: list[MemoryTag]


class ResumeMemory(_Operation, frozen=True):
    tags: list[MemoryTag]


RankOperation = (  # Every rank carries these out. The other operations concern rank 0 alone.
    UpdateFromDisk
    | JoinGroup
    | LeaveGroup
    | BeginUpdate
    | ReceiveBucket
    | EndUpdate
    | AbandonUpdate
    | ReleaseMemory
    | ResumeMemory
)
RolloutOperation = Pause | Continue | SetVersion | RankOperation


class WeightsLabel(NamedTuple):
    version: str
    fingerprint: str


class ServingState(Struct, frozen=True, kw_only=True):
    fingerprint: str
    model_path: str  # Of the last checkpoint that was read from the disk.
    version: str | None = None  # None until an operation has named one.
    is_paused: bool = False
    is_updating: bool = False  # More tensors are expected. Requests wait meanwhile.
    is_damaged: bool = False  # An update failed midway.
    refusal: str = ""  # Why new requests are refused, if they are.

    @property
    def stands_still(self) -> bool:
        return self.is_paused or self.is_updating or bool(self.refusal)
