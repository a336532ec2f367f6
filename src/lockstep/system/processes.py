"""Setting up Lockstep's own Python processes."""

import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager


def child_environment() -> dict[str, str]:
    """In which a child imports the same Lockstep as this process."""
    return os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}


@contextmanager
def frozen_heap() -> Iterator[None]:
    """Keeps the garbage collector off all that exists so far. Walking a loaded engine would stall a step for 0.2 s."""
    gc.collect()
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
