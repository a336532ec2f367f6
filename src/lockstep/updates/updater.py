"""One rank's side of weight updates. Every rank performs the same operations, and they agree after each stage.

So no rank writes what another has refused, and the public attributes are the same on all ranks.
"""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TypeVar

import torch

from lockstep.ops.transfer import Fence
from lockstep.protocol import rollouts
from lockstep.protocol.errors import CheckpointError, LockstepError, RequestError
from lockstep.protocol.wire import Failed
from lockstep.startup.fingerprint import take_fingerprint
from lockstep.startup.start import LoadedRank
from lockstep.startup.tiers import name_pages
from lockstep.updates import files, memory
from lockstep.updates.change import Assembly, Change, from_files
from lockstep.updates.parts import LoadedWeights, name_of, name_some
from lockstep.updates.trainer import TrainerGroup

T = TypeVar("T")

logger = logging.getLogger(__name__)


class _FailedElsewhere(Exception):
    """The rank that failed reports the cause."""


@dataclass(kw_only=True)
class OpenUpdate:
    """An update that has begun, and has neither ended nor failed."""

    assemblies: list[Assembly]  # Of the models that take the trainer's tensors.
    is_announced: bool  # It began with `BeginUpdate`, so only `EndUpdate` ends it.
    version: str | None = None
    has_written: bool = False
    is_whole: bool = False  # Every tensor of the target has come, or none has, and no part is left unwritten.
    groups: set[str] = field(default_factory=set)


def _leaves_weights_alone(operation: rollouts.RankOperation) -> bool:
    is_implied_end = isinstance(operation, rollouts.EndUpdate) and operation.is_implied
    return is_implied_end or isinstance(operation, rollouts.JoinGroup | rollouts.LeaveGroup)


class Updater:
    def __init__(self, rank: LoadedRank) -> None:
        self.fingerprint = rank.info.fingerprint
        self.namespace = rank.lower_tiers.namespace if rank.lower_tiers else ""  # Of the cache's keys.
        self.model_path = rank.info.settings.model_path
        self.version: str | None = None  # As the last update named it.
        self.num_updates = 0
        self.open_update: OpenUpdate | None = None
        self.is_damaged = False  # An update failed after it had written something.
        self.has_lost_weights = False  # They were released, and have not been written since.
        self.released: set[rollouts.MemoryTag] = set()
        self._rank = rank
        self._models = rank.models
        self._ops = rank.runner.ops
        self._world = rank.models.target.layout.world
        self._groups: dict[str, TrainerGroup] = {}
        self._are_weights_on_disk = True  # No broadcast has changed them since they were read there.
        self._owed: set[str] = set()  # The target's tensors of failed updates. The next one must bring them again.

    @torch.inference_mode()
    def perform(self, operation: rollouts.RankOperation) -> Failed | None:
        """This rank's error, if it had one. No step may be in flight."""
        try:
            if self._rank.runner.balancer and not _leaves_weights_alone(operation):
                self._rank.runner.balancer.send_experts_home()  # Each rank writes the experts that it loaded.
            self._dispatch(operation)
        except _FailedElsewhere:
            pass
        except Exception as error:
            if not isinstance(error, LockstepError):
                logger.exception("rank %d failed at %s", self._world.rank, type(operation).__name__)
            return Failed.of(error)
        return None

    def has_lost_trainer(self) -> bool:
        """Whether the open update's trainer has gone with tensors unsent. One rank may call this by itself."""
        update = self.open_update
        if update is None or update.is_whole:
            return False
        return not all(group.is_trainer_there() for name, group in self._groups.items() if name in update.groups)

    def _dispatch(self, operation: rollouts.RankOperation) -> None:
        match operation:
            case rollouts.JoinGroup():
                self._join(operation)
            case rollouts.LeaveGroup(name):
                self._check_group(name)
                self._leave(name)
            case rollouts.UpdateFromDisk():
                self._check_writable()
                self._begin(is_announced=True)
                self._within_update(lambda: self._read_files(operation))
            case rollouts.BeginUpdate(selector):
                self._check_writable()
                self._begin(selector, is_announced=True)
            case rollouts.ReceiveBucket():
                self._check_group(operation.group)
                self._within_update(lambda: self._receive(operation))
            case rollouts.EndUpdate(is_implied):
                self._end(is_implied=is_implied)
            case rollouts.AbandonUpdate():
                self._abandon()
            case rollouts.ReleaseMemory(tags):
                self._release(set(tags))
            case rollouts.ResumeMemory(tags):
                self._resume(set(tags) & self.released)

    # The trainers' groups

    def _join(self, join: rollouts.JoinGroup) -> None:
        """A trainer that has been restarted may use its group's name again."""

        def connect() -> None:
            timeout = self._models.settings.dist_timeout
            self._groups[join.name] = TrainerGroup(join, self._world.rank, self._ops.device, timeout)

        if not 1 <= join.rank_offset <= join.world_size - self._world.size:
            raise RequestError(
                f"rank_offset is {join.rank_offset} and world_size {join.world_size}, but the trainer is rank 0, and "
                f"this engine takes {self._world.size} of the ranks from rank_offset on"
            )
        if self.open_update and join.name in self.open_update.groups:
            self._abandon()
        self._leave(join.name)
        self._within_group(join.name, connect)

    def _within_group(self, name: str, stage: Callable[[], T]) -> T:
        """After a failure the members are out of step. Leaving at once also frees the ranks that wait for this one."""

        def run_or_leave() -> T:
            try:
                return stage()
            except Exception:
                self._leave(name)
                raise

        try:
            return self._together(run_or_leave)
        except _FailedElsewhere:
            self._leave(name)
            raise

    def _check_group(self, name: str) -> None:
        if name not in self._groups:
            raise RequestError(f"there is no group {name!r}: /init_weights_update_group makes one")

    def _leave(self, name: str) -> None:
        if name in self._groups:
            self._groups.pop(name).close()

    # An update's life

    def _begin(self, selector: rollouts.Selector = "all", *, is_announced: bool) -> OpenUpdate:
        self._abandon()
        if is_announced and not self.is_damaged:
            self._owed.clear()
        has_own_names = self._models.settings.speculative_draft_model_path is not None  # They may be the target's too.
        takers = [] if selector == "draft" else [self._target]
        if selector == "draft" or (selector == "all" and not has_own_names):
            takers.append(self._draft)
        self.open_update = OpenUpdate(assemblies=[Assembly(weights) for weights in takers], is_announced=is_announced)
        return self.open_update

    def _within_update(self, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception:
            self._abandon()
            raise

    def _abandon(self) -> None:
        if self.open_update:
            self.is_damaged |= self.open_update.has_written
            self._owed |= self._received_of_target()
            self.open_update = None

    def _read_files(self, request: rollouts.UpdateFromDisk) -> None:
        def check() -> list[Change]:
            target = files.open_target(self._models, request)
            drafter = files.open_drafter(self._models, request, target)
            of_drafter = from_files(self._draft, drafter) if drafter else Assembly(self._draft).finish()
            return [from_files(self._target, target), of_drafter]

        assert self.open_update is not None
        self.open_update.version = request.version
        changes = self._together(check)
        self._owed.update(name for part in changes[0].parts for name in part.names)
        self._write(changes)
        self._commit()
        self._are_weights_on_disk = True
        self.model_path = request.model_path

    def _receive(self, bucket: rollouts.ReceiveBucket) -> None:
        """The broadcasts are taken before anything is refused, so that the trainer is not left waiting in one."""
        update = self.open_update or self._begin(is_announced=False)
        update.version = bucket.version or update.version
        update.groups.add(bucket.group)
        names = {spec.name for spec in bucket.tensors}
        wanted = set()
        for assembly in update.assemblies:
            assembly.received |= names & assembly.weights.sources.keys()
            wanted |= {name for name in names if name in assembly.weights.names}
        tensors = self._within_group(bucket.group, lambda: self._groups[bucket.group].receive(bucket, wanted))
        self._check_writable()
        self._check_names(names)
        self._write(self._together(lambda: [assembly.add(tensors) for assembly in update.assemblies]))
        if update.has_written:
            self._are_weights_on_disk = False

        received = self._received_of_target()
        has_target = not received or received.issuperset(self._target.names)
        has_gaps = any(assembly.waiting or assembly.weights.spoiled for assembly in update.assemblies)
        update.is_whole = self._on_all(has_target and not has_gaps)
        if update.is_whole and not update.is_announced:
            self._finish()

    def _check_names(self, names: set[str]) -> None:
        """A tensor that a checkpoint may hold unused, such as a tied head, may be sent too."""
        unknown = names - self._target.sources.keys() - self._draft.sources.keys()
        if unexcused := sorted(name for name in unknown if not self._models.target.is_excused(name)):
            raise CheckpointError(f"the update holds {name_some(unexcused)}, which no layer of this model uses")

    def _end(self, *, is_implied: bool) -> None:
        if self.open_update is None:
            if not is_implied:
                raise RequestError("no weight update is open: it has failed, or /begin_weight_update was not called")
            if not self.is_damaged:
                self._owed.clear()
        elif is_implied and self.open_update.is_announced:
            raise RequestError("a weight update is open: call /end_weight_update first")
        else:
            self._within_update(self._finish)

    def _finish(self) -> None:
        def check() -> list[Change]:
            assert self.open_update is not None
            if missing := self._owed - self._received_of_target():
                raise CheckpointError(f"the update lacks {name_some(missing)}, which a failed update left unfinished")
            begun = {assembly.weights: assembly for assembly in self.open_update.assemblies}
            return [(begun.get(weights) or Assembly(weights)).finish() for weights in (self._target, self._draft)]

        self._write(self._together(check))
        self._commit()

    def _write(self, changes: Sequence[Change]) -> None:
        def write() -> None:
            self._wait_for_device()
            for change in changes:
                change.write()
            self._wait_for_device()

        assert self.open_update is not None
        if not self._on_all(not any(change.parts for change in changes)):
            self.open_update.has_written = True
            self._together(write)

    def _commit(self) -> None:
        """Name the weights as a fresh start on them would."""
        assert self.open_update is not None
        models = self._models
        if models.settings.load_format == "dummy":
            real_names = {name_of(key) for key in models.target.digests}
            if self._on_all(real_names.issuperset(self._target.names)):
                models = replace(models, settings=replace(models.settings, load_format="auto"))
        self.fingerprint = take_fingerprint(models, self._ops, self._rank.file_digests)
        self.namespace = name_pages(models, self._rank.memory.cache, self.fingerprint, self._ops.device)
        self.num_updates += 1
        self.version = self.open_update.version or self.version
        self.open_update = None
        self.is_damaged = False
        self.has_lost_weights = False
        self._owed.clear()

    def _received_of_target(self) -> set[str]:
        assemblies = self.open_update.assemblies if self.open_update else []
        return next((assembly.received for assembly in assemblies if assembly.weights is self._target), set())

    # Memory

    def _release(self, tags: set[rollouts.MemoryTag]) -> None:
        def release() -> None:
            self._wait_for_device()
            if "weights" in tags:
                memory.release_weights(self._rank, [self._target, self._draft])
            if "kv_cache" in tags:
                memory.release_cache(self._rank)

        if self._ops.device.type != "cpu" and not self._rank.releasable:
            raise RequestError("on a GPU, memory can be released only if the engine has --enable-memory-saver")
        if self.open_update:
            raise RequestError("a weight update is open, so no memory can be released")
        self.released |= tags
        self.has_lost_weights |= "weights" in tags
        self._together(release)

    def _resume(self, tags: set[rollouts.MemoryTag]) -> None:
        """Weights are read again if the disk still has them. Those that came by broadcast must be sent again."""
        self._together(lambda: memory.resume(self._rank, tags))
        self.released -= tags
        if "weights" in tags and self._are_weights_on_disk and not self.is_damaged:
            self._begin(is_announced=True)
            with suppress(CheckpointError, _FailedElsewhere):  # Requests are then refused until the next update.
                self._within_update(self._finish)

    def _check_writable(self) -> None:
        if self._models.settings.load_format == "dummy" and self._models.host_table_bytes:
            raise RequestError("Engram's dummy tables cannot be updated: start the engine on a real checkpoint")
        if "weights" in self.released:
            raise RequestError("the weights' memory is released: call /resume_memory_occupation first")

    # The ranks

    def _together(self, stage: Callable[[], T]) -> T:
        """Raises on every rank if it does on one."""
        try:
            result = stage()
        except Exception:
            self._on_all(False)
            raise
        if not self._on_all(True):
            raise _FailedElsewhere
        return result

    def _on_all(self, is_true: bool) -> bool:
        return all(self._world.poll(self._ops.device, int(is_true)))

    def _wait_for_device(self) -> None:
        if self._rank.offload:
            self._rank.offload.finish_swaps()
        Fence(self._ops.device).wait()

    @cached_property
    def _target(self) -> LoadedWeights:
        return LoadedWeights(self._models.target, self._ops, getattr(torch, self._models.settings.dtype))

    @cached_property
    def _draft(self) -> LoadedWeights:
        return LoadedWeights(self._models.draft, self._ops, getattr(torch, self._models.settings.dtype))
