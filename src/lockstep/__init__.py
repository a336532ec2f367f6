"""An inference server in which speculation, batching and caching never change a token or a logprob.

The names in `__all__` are the public API. Every other module is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lockstep.protocol.errors import EngineError, LockstepError, RequestError, SettingsError

if TYPE_CHECKING:
    from lockstep.frontend.api import Engine
    from lockstep.frontend.batches import BatchError
    from lockstep.frontend.context import ContextOverflowError
    from lockstep.frontend.params import SamplingParams
    from lockstep.frontend.results import Chunk, Completion, Score, ToolCall, ToolCallPart

__version__ = "0.1.0"

__all__ = [
    "BatchError",
    "Chunk",
    "Completion",
    "ContextOverflowError",
    "Engine",
    "EngineError",
    "LockstepError",
    "RequestError",
    "SamplingParams",
    "Score",
    "SettingsError",
    "ToolCall",
    "ToolCallPart",
]

_FRONTEND_MODULES = {
    "BatchError": "batches",
    "ContextOverflowError": "context",
    "Engine": "api",
    "SamplingParams": "params",
}


def __getattr__(name: str) -> Any:
    """Imports on first use, so that `import lockstep` is instant."""
    if name in __all__:
        return getattr(import_module(f"lockstep.frontend.{_FRONTEND_MODULES.get(name, 'results')}"), name)
    raise AttributeError(f"module 'lockstep' has no attribute {name!r}")
