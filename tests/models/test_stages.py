"""The stages between a checkpoint's FP8 bytes and a kernel."""

import pytest
import torch

from lockstep.ops import load_ops
from lockstep.ops.cpu import CpuOps
from lockstep.ops.reference.matrices import dequantize
from lockstep.ops.types import Matrix
from lockstep.protocol.errors import EngineError
from lockstep.weights import loader
from lockstep.weights.reshape import to_fnuz
from tests.engine.driving import start


def every_code():
    codes = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn)[:, None].repeat(1, 16)
    return Matrix(format="fp8", n=256, k=16, data=codes, scales=torch.tensor([[0.3], [7.0]]), block=(128, 128))


def test_all_256_codes_keep_their_values_in_fnuz():
    before, converted = dequantize(every_code())[:, 0], to_fnuz(every_code())
    finite = before.isfinite()
    assert (~finite).nonzero().flatten().tolist() == [0x7F, 0xFF]
    assert converted.data.dtype == torch.float8_e4m3fnuz
    assert dequantize(converted).isfinite().all()
    assert torch.equal(dequantize(converted)[finite, 0], before[finite])

    ops, out = load_ops("cpu", torch.device("cpu"), torch.float32, 1, fnuz=True), torch.empty(1, 256)
    ops.linear(torch.eye(16)[:1], ops.pack(converted), out)
    assert torch.equal(out[0, finite], before[finite])


def test_skipping_the_fnuz_stage_fails_at_load(monkeypatch):
    monkeypatch.setattr(loader, "to_fnuz", lambda matrix: matrix)
    with pytest.raises(EngineError, match=r"layers\.0\..*weight was not converted to e4m3fnuz"):
        start("deepseek-v3", fp8_format="e4m3fnuz")


def test_skipping_the_repacking_stage_fails_at_load(monkeypatch):
    monkeypatch.setattr(CpuOps, "pack", lambda self, matrix: matrix)
    with pytest.raises(EngineError, match=r"embed_tokens\.weight is in the 'rows' layout"):
        start("deepseek-v3", fp8_format="e4m3fnuz")
