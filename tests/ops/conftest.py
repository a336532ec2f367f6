"""The back ends under test. `checks.cases` chooses among them; select one with `-k`."""

import importlib.util
from functools import cache

import pytest
import torch

from lockstep.ops import Ops, load_ops
from tests.ops import emulator
from tests.ops.inputs import BACK_ENDS, Inputs


@cache
def _load(name: str) -> Ops:
    back_end = BACK_ENDS[name]
    return load_ops(back_end.ops, torch.device(back_end.device), back_end.dtype, num_threads=2)


@pytest.fixture
def inputs(request, monkeypatch) -> Inputs:
    if request.param in ("interpreter", "emulator"):
        if torch.cuda.is_available() or not importlib.util.find_spec("triton"):
            pytest.skip("Triton's interpreter stands in for a GPU only where there is none, and needs Triton")
        monkeypatch.setattr("lockstep.ops.cuda.hopper.driver.run", emulator.run)
    return Inputs(_load(request.param), BACK_ENDS[request.param].effort)
