"""The kinds of checkpoint, by `--load-format`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from lockstep.weights.checkpoint import Checkpoint
from lockstep.weights.sources.dummy import DummyCheckpoint
from lockstep.weights.sources.safetensors import SafetensorsCheckpoint

SOURCES: dict[str, Callable[[Path, dict[str, Any]], Checkpoint]] = {
    "auto": SafetensorsCheckpoint,
    "safetensors": SafetensorsCheckpoint,
    "dummy": DummyCheckpoint,
}


def open_checkpoint(folder: Path, load_format: str = "auto", overrides: dict[str, Any] | None = None) -> Checkpoint:
    return SOURCES[load_format](folder, overrides or {})
