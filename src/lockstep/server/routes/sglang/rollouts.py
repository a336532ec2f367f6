"""The routes that a trainer calls. See docs/rollouts.md."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any, ClassVar, Literal, NoReturn

from msgspec import Struct
from starlette.responses import Response

from lockstep.frontend.rollouts import PauseMode, all_or, tensor_specs
from lockstep.protocol import rollouts
from lockstep.protocol.errors import EngineError, LockstepError, RequestError
from lockstep.protocol.rollouts import Count, ModelPath, Name
from lockstep.server.body import Body
from lockstep.server.endpoint import Endpoint, RequestContext
from lockstep.server.protocol import json_response
from lockstep.server.routes.sglang.protocol import SGLANG
from lockstep.server.service import RUNNING_PHASES


class Outcome(Struct):
    success: bool
    message: str


class PauseRequest(Body, kw_only=True):
    mode: PauseMode = "abort"


class VersionRequest(Body, kw_only=True):
    new_version: Name
    abort_all_requests: bool = True  # As in SGLang.


class _Update(Body, kw_only=True):
    """SGLang's `flush_cache` has no effect, since cached pages never outlive their weights."""

    weight_version: Name | None = None
    abort_all_requests: bool = False


class DiskRequest(_Update, kw_only=True):
    model_path: ModelPath
    load_format: rollouts.LoadFormat = "auto"
    draft_model_path: ModelPath | None = None


class GroupRequest(Body, kw_only=True):
    group_name: Name = rollouts.DEFAULT_GROUP


class JoinRequest(GroupRequest, kw_only=True):
    master_address: Name
    master_port: rollouts.Port
    rank_offset: Count
    world_size: Count
    backend: rollouts.Backend = "nccl"


class BeginRequest(Body, kw_only=True):
    selector: rollouts.Selector = "all"
    sync_base: bool = True


class BucketRequest(_Update, kw_only=True):
    unbuilt: ClassVar[Mapping[str, str]] = {"sparse_metadata": "sending only the changes of weights"}

    names: list[str]
    dtypes: list[str]
    shapes: list[tuple[Count, ...]]
    group_name: Name = rollouts.DEFAULT_GROUP
    load_format: Literal["flattened_bucket"] | None = None


class MemoryRequest(Body, kw_only=True):
    tags: list[rollouts.MemoryTag] | None = None


async def pause_generation(context: RequestContext, body: PauseRequest) -> Response:
    """Stop stepping. `abort` ends every request, `retract` takes their pages, and `in_place` lets them keep those."""
    return await _outcome(context.frontend.rollouts.pause(body.mode), "Generation is paused.")


async def continue_generation(context: RequestContext) -> Response:
    """Go on after a pause. This also ends an update by broadcast that `/begin_weight_update` did not announce."""
    return await _outcome(context.frontend.rollouts.perform(rollouts.Continue()), "Generation continues.")


async def get_weight_version(context: RequestContext) -> dict[str, Any]:
    """The version and the fingerprint of the weights that are served."""
    weights = context.frontend.rollouts.weights
    return {"weight_version": weights.version, "system_fingerprint": weights.fingerprint}


async def update_weight_version(context: RequestContext, body: VersionRequest) -> dict[str, Any]:
    """Give the weights that are served another name."""
    await context.frontend.rollouts.perform(rollouts.SetVersion(body.new_version), abort_all=body.abort_all_requests)
    return {"success": True, "message": "The weight version is updated.", "new_version": body.new_version}


async def update_weights_from_disk(context: RequestContext, body: DiskRequest) -> Response:
    """Check another checkpoint of the same model, and then serve it."""
    update = rollouts.UpdateFromDisk(body.model_path, body.load_format, body.draft_model_path, body.weight_version)
    updating = context.frontend.rollouts.perform(update, abort_all=body.abort_all_requests)
    return await _outcome(updating, "The weights are updated.")


async def init_weights_update_group(context: RequestContext, body: JoinRequest) -> Response:
    """Join every rank to a trainer's `torch.distributed` group. It answers once the whole group has met."""
    host = body.master_address.removeprefix("[").removesuffix("]")
    join = rollouts.JoinGroup(body.group_name, host, body.master_port, body.rank_offset, body.world_size, body.backend)
    return await _outcome(context.frontend.rollouts.perform(join), "The group is ready.")


async def destroy_weights_update_group(context: RequestContext, body: GroupRequest) -> Response:
    """Leave a trainer's group."""
    return await _outcome(context.frontend.rollouts.perform(rollouts.LeaveGroup(body.group_name)), "The group is gone.")


async def begin_weight_update(context: RequestContext, body: BeginRequest) -> Response:
    """Open an update by broadcast. Requests wait until `/end_weight_update`."""
    if not body.sync_base:
        raise RequestError("sync_base: LoRA is not supported, so an update is always one of the base weights")
    return await _outcome(context.frontend.rollouts.perform(rollouts.BeginUpdate(body.selector)), "The update is open.")


async def update_weights_from_distributed(context: RequestContext, body: BucketRequest) -> Response:
    """Receive some tensors, which the trainer broadcasts in this order."""
    tensors = tensor_specs(body.names, body.dtypes, body.shapes)
    bucket = rollouts.ReceiveBucket(body.group_name, tensors, body.load_format is not None, body.weight_version)
    control = context.frontend.rollouts
    try:
        await control.perform(bucket, abort_all=body.abort_all_requests)
    except LockstepError as error:
        return _failure(error)
    if control.state.is_updating:
        ending = "every tensor has come, or until /end_weight_update or /continue_generation"
        return json_response(Outcome(True, f"The tensors have come. Requests wait until {ending}."))
    return json_response(Outcome(True, "The weights are updated."))


async def end_weight_update(context: RequestContext) -> Response:
    """Serve the weights that have come since `/begin_weight_update`."""
    return await _outcome(context.frontend.rollouts.perform(rollouts.EndUpdate()), "The weights are updated.")


async def update_weights_from_tensor(context: RequestContext) -> NoReturn:
    """Always 400, since the route takes pickles."""
    raise RequestError(
        "/update_weights_from_tensor is not supported, since it takes pickles, which can run code: use "
        "/update_weights_from_distributed or /update_weights_from_disk"
    )


async def release_memory_occupation(context: RequestContext, body: MemoryRequest) -> Response:
    """Free the memory that `tags` name, or all of it. Requests are refused until it is resumed."""
    releasing = context.frontend.rollouts.perform(rollouts.ReleaseMemory(all_or(body.tags)))
    return await _outcome(releasing, "The memory is released.")


async def resume_memory_occupation(context: RequestContext, body: MemoryRequest) -> Response:
    """Take released memory back."""
    resuming = context.frontend.rollouts.perform(rollouts.ResumeMemory(all_or(body.tags)))
    return await _outcome(resuming, "The memory is resumed.")


async def _outcome(operation: Awaitable[None], message: str) -> Response:
    try:
        await operation
    except LockstepError as error:
        return _failure(error)
    return json_response(Outcome(True, message))


def _failure(error: LockstepError) -> Response:
    return json_response(Outcome(False, str(error)), 500 if isinstance(error, EngineError) else 400)


def _post(path: str, handler: Callable[..., Awaitable[Any]], body: type[Body] | None = None) -> Endpoint:
    return Endpoint(
        SGLANG, ["POST"], [path], handler, body=body, reply=Outcome, phases=RUNNING_PHASES, needs_body=False
    )


ENDPOINTS = [
    Endpoint(SGLANG, ["GET"], ["/get_weight_version", "/weight_version"], get_weight_version, reply=dict[str, Any]),
    _post("/pause_generation", pause_generation, PauseRequest),
    _post("/continue_generation", continue_generation),
    _post("/update_weight_version", update_weight_version, VersionRequest),
    _post("/update_weights_from_disk", update_weights_from_disk, DiskRequest),
    _post("/init_weights_update_group", init_weights_update_group, JoinRequest),
    _post("/destroy_weights_update_group", destroy_weights_update_group, GroupRequest),
    _post("/begin_weight_update", begin_weight_update, BeginRequest),
    _post("/update_weights_from_distributed", update_weights_from_distributed, BucketRequest),
    _post("/end_weight_update", end_weight_update),
    _post("/update_weights_from_tensor", update_weights_from_tensor),
    _post("/release_memory_occupation", release_memory_occupation, MemoryRequest),
    _post("/resume_memory_occupation", resume_memory_occupation, MemoryRequest),
]
