"""The methods of `lockstep.Engine` that a trainer calls. They are named after the routes of docs/rollouts.md."""

import os
from collections.abc import Sequence
from typing import Literal

from lockstep.frontend.arguments import checked
from lockstep.frontend.frontend import Frontend
from lockstep.frontend.loop_thread import LoopThread
from lockstep.frontend.rollouts import PauseMode, all_or, tensor_specs
from lockstep.protocol import rollouts


class TrainerApi:
    """Each method blocks until it is done, and raises a `LockstepError` that names the cause if it fails."""

    _frontend: Frontend
    _loop: LoopThread

    @property
    def weight_version(self) -> str:
        return self._frontend.rollouts.weights.version

    def update_weight_version(self, new_version: str, *, abort_all_requests: bool = True) -> None:
        self._perform(rollouts.SetVersion(new_version), abort_all=abort_all_requests)

    def pause_generation(self, mode: PauseMode = "abort") -> None:
        """`abort` ends every request, `retract` takes their pages, and `in_place` lets them keep those."""
        self._loop.run(self._frontend.rollouts.pause(checked(mode, PauseMode, "mode")))

    def continue_generation(self) -> None:
        self._perform(rollouts.Continue())

    def update_weights_from_disk(
        self,
        model_path: str | os.PathLike[str],
        load_format: rollouts.LoadFormat = "auto",
        *,
        draft_model_path: str | os.PathLike[str] | None = None,
        weight_version: str | None = None,
        abort_all_requests: bool = False,
    ) -> None:
        """Serve another checkpoint of the same model. A bad one leaves the old weights serving."""
        draft = None if draft_model_path is None else os.fspath(draft_model_path)
        update = rollouts.UpdateFromDisk(os.fspath(model_path), load_format, draft, weight_version)
        self._perform(update, abort_all=abort_all_requests)

    def init_weights_update_group(
        self,
        master_address: str,
        master_port: int,
        rank_offset: int,
        world_size: int,
        group_name: str = rollouts.DEFAULT_GROUP,
        backend: rollouts.Backend = "nccl",
    ) -> None:
        """It returns once the trainer has joined too, so a trainer in this process needs another thread."""
        self._perform(rollouts.JoinGroup(group_name, master_address, master_port, rank_offset, world_size, backend))

    def destroy_weights_update_group(self, group_name: str = rollouts.DEFAULT_GROUP) -> None:
        self._perform(rollouts.LeaveGroup(group_name))

    def begin_weight_update(self, selector: rollouts.Selector = "all") -> None:
        self._perform(rollouts.BeginUpdate(selector))

    def update_weights_from_distributed(
        self,
        names: Sequence[str],
        dtypes: Sequence[object],
        shapes: Sequence[Sequence[int]],
        group_name: str = rollouts.DEFAULT_GROUP,
        *,
        load_format: Literal["flattened_bucket"] | None = None,
        weight_version: str | None = None,
        abort_all_requests: bool = False,
    ) -> None:
        """Receive the tensors that the trainer broadcasts meanwhile. `dtypes` are PyTorch's, or their names."""
        is_flattened = checked(load_format, Literal["flattened_bucket"] | None, "load_format") is not None
        bucket = rollouts.ReceiveBucket(group_name, tensor_specs(names, dtypes, shapes), is_flattened, weight_version)
        self._perform(bucket, abort_all=abort_all_requests)

    def end_weight_update(self) -> None:
        self._perform(rollouts.EndUpdate())

    def release_memory_occupation(self, tags: Sequence[rollouts.MemoryTag] | None = None) -> None:
        self._perform(rollouts.ReleaseMemory(all_or(tags)))

    def resume_memory_occupation(self, tags: Sequence[rollouts.MemoryTag] | None = None) -> None:
        self._perform(rollouts.ResumeMemory(all_or(tags)))

    def _perform(self, operation: rollouts.RolloutOperation, *, abort_all: bool = False) -> None:
        operation = checked(operation, type(operation), "an argument")
        self._loop.run(self._frontend.rollouts.perform(operation, abort_all=abort_all))
