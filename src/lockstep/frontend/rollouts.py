"""Pausing the engine, updating its weights and releasing its memory, for the server's routes and for `Engine`."""

from collections.abc import Callable, Sequence
from typing import Literal, get_args

from lockstep.cluster.client import WorkerClient
from lockstep.protocol import rollouts
from lockstep.protocol.errors import RequestError

PauseMode = Literal["abort", "retract", "in_place"]


class Rollouts:
    """An operation that fails raises a `LockstepError` that names the cause."""

    def __init__(self, worker: WorkerClient, abort_all: Callable[[], None]) -> None:
        self._worker = worker
        self._abort_all = abort_all

    @property
    def state(self) -> rollouts.ServingState:
        return self._worker.state

    @property
    def weights(self) -> rollouts.WeightsLabel:
        return self._worker.weights

    @property
    def is_performing(self) -> bool:
        return self._worker.is_performing

    def name_first_version(self, version: str) -> None:
        self._worker.first_version = version

    async def perform(self, operation: rollouts.RolloutOperation, *, abort_all: bool = False) -> None:
        """It goes on if the caller is cancelled."""
        if abort_all:
            self._abort_all()
        await self._worker.perform(operation)

    async def pause(self, mode: PauseMode) -> None:
        await self.perform(rollouts.Pause(retract=mode != "in_place"), abort_all=mode == "abort")


def all_or(tags: Sequence[rollouts.MemoryTag] | None) -> list[rollouts.MemoryTag]:
    return list(tags or get_args(rollouts.MemoryTag))


def tensor_specs(
    names: Sequence[str], dtypes: Sequence[object], shapes: Sequence[Sequence[int]]
) -> list[rollouts.TensorSpec]:
    if not len(names) == len(dtypes) == len(shapes) == len(set(names)):
        raise RequestError("names, dtypes and shapes must be equally long, and no name may come twice")
    return [
        rollouts.TensorSpec(name, str(dtype).removeprefix("torch."), tuple(shape))
        for name, dtype, shape in zip(names, dtypes, shapes, strict=True)
    ]
