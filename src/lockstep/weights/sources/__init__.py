"""The kinds of checkpoint, by `--load-format`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from lockstep.protocol.errors import SettingsError
from lockstep.system.hub import is_gguf
from lockstep.weights.checkpoint import Checkpoint
from lockstep.weights.sources.dummy import DummyCheckpoint
from lockstep.weights.sources.gguf import DummyGgufCheckpoint, GgufCheckpoint
from lockstep.weights.sources.safetensors import SafetensorsCheckpoint

SOURCES: dict[str, Callable[[Path, dict[str, Any]], Checkpoint]] = {
    "auto": SafetensorsCheckpoint,
    "safetensors": SafetensorsCheckpoint,
    "dummy": DummyCheckpoint,
}
GGUF_SOURCES: dict[str, Callable[[Path, dict[str, Any]], Checkpoint]] = {
    "auto": GgufCheckpoint,
    "gguf": GgufCheckpoint,
    "dummy": DummyGgufCheckpoint,
}


def open_checkpoint(folder: Path, load_format: str = "auto", overrides: dict[str, Any] | None = None) -> Checkpoint:
    sources = GGUF_SOURCES if is_gguf(folder) else SOURCES
    if load_format not in sources:
        raise SettingsError(f"--load-format {load_format}: {folder} is in another format; drop the flag")
    return sources[load_format](folder, overrides or {})
