"""`/v1/models`."""

from typing import Any

from lockstep.server.endpoint import RequestContext


async def list_models(context: RequestContext) -> dict[str, Any]:
    """List the one model."""
    return {"object": "list", "data": [await describe_model(context)]}


async def describe_model(context: RequestContext) -> dict[str, Any]:
    """Describe the one model, whatever name is asked for."""
    name = context.service.model_name
    return {
        "id": name,
        "object": "model",
        "created": context.service.created,
        "owned_by": "lockstep",
        "root": name,
        "parent": None,
        "max_model_len": context.frontend.info.max_request_tokens,
    }
