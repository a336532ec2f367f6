"""The OpenAPI document, derived from the types that the routes decode and encode."""

from collections.abc import Sequence
from typing import Any

import msgspec

import lockstep
from lockstep.server.access import OPEN_PATHS
from lockstep.server.endpoint import Endpoint

_KEY_SCHEMES = {
    "key": {"type": "http", "scheme": "bearer"},
    "key_header": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}


def document(endpoints: Sequence[Endpoint]) -> dict[str, Any]:
    kinds = [kind for endpoint in endpoints for kind in (endpoint.body, endpoint.reply) if kind]
    references, components = msgspec.json.schema_components(kinds, ref_template="#/components/schemas/{name}")
    content = {kind: {"application/json": {"schema": schema}} for kind, schema in zip(kinds, references, strict=True)}

    paths = {}
    for endpoint in endpoints:
        for path in endpoint.paths:
            operation = _operation(endpoint, path, content)
            paths[path.replace(":path}", "}")] = {method.lower(): operation for method in endpoint.methods}
    return {
        "openapi": "3.1.0",
        "info": {
            "title": "Lockstep",
            "version": lockstep.__version__,
            "description": "A null request field is the same as a missing one. The key is needed only with --api-key.",
        },
        "paths": paths,
        "security": [*({name: []} for name in _KEY_SCHEMES), {}],
        "components": {"schemas": components, "securitySchemes": _KEY_SCHEMES},
    }


def _operation(endpoint: Endpoint, path: str, content: dict[Any, dict[str, Any]]) -> dict[str, Any]:
    """`content` holds the description of each type of body and reply."""
    success: dict[str, Any] = {"description": "Success."}
    operation: dict[str, Any] = {
        "summary": endpoint.handler.__doc__,
        "responses": {"200": success, "default": {"description": "An error, with a message that names its cause."}},
    }
    if endpoint.reply:
        success["content"] = dict(content[endpoint.reply])
    if endpoint.body:
        operation["requestBody"] = {"required": True, "content": content[endpoint.body]}
        if "stream" in endpoint.body.__struct_fields__:
            success["content"]["text/event-stream"] = {}
    if path in OPEN_PATHS:
        operation["security"] = []
    if "{name:path}" in path:
        operation["parameters"] = [{"name": "name", "in": "path", "required": True, "schema": {"type": "string"}}]
    return operation
