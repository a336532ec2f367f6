"""An inference server in which speculation, batching and caching never change a token or a logprob.

The names in `__all__` are the public API. Every other module is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lockstep.protocol.errors import EngineError, LockstepError, RequestError, SettingsError

if TYPE_CHECKING:
    from lockstep.frontend.api import Chunk, Completion, Engine, ToolCall
    from lockstep.frontend.context import ContextOverflowError
    from lockstep.frontend.params import SamplingParams

__version__ = "0.1.0"

__all__ = [
    "Chunk",
    "Completion",
    "ContextOverflowError",
    "Engine",
    "EngineError",
    "LockstepError",
    "RequestError",
    "SamplingParams",
    "SettingsError",
    "ToolCall",
]


def __getattr__(name: str) -> Any:
    """Imports on first use, so that `import lockstep` is instant."""
    if name in __all__:
        return getattr(import_module("lockstep.frontend.api"), name)
    raise AttributeError(f"module 'lockstep' has no attribute {name!r}")
