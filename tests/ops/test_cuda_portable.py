"""The logic of the Triton kernels with the tiles and the FP8 conversions of cards other than Hopper."""

from types import SimpleNamespace

import pytest
import torch

from lockstep.ops import load_ops
from lockstep.ops.types import Experts, Matrix
from lockstep.protocol.errors import EngineError
from lockstep.weights.reshape import to_fnuz
from tests.ops import test_rowwise
from tests.ops.checks import TOLERANCE, assert_close, assert_same_bits, on
from tests.ops.inputs import BACK_ENDS, F16, F32, FP8, Cache, Inputs, Run, Stream, Weight

triton = pytest.importorskip("triton")

from lockstep.ops.cuda import card  # noqa: E402

INTERPRETER = ("interpreter",)


@pytest.fixture
def old_card(monkeypatch):
    monkeypatch.setattr(card, "current", lambda: card.Card("sm_80", 108, has_e4m3fn=False))


def half_precision(inputs):
    """Float32 has the same tile on every card."""
    return Inputs(load_ops("cuda", inputs.device, F16), BACK_ENDS["interpreter"].effort)


@on(INTERPRETER)
@pytest.mark.parametrize("fnuz", [False, True])
def test_all_256_codes_are_read(inputs, old_card, fnuz):
    codes = torch.arange(256, dtype=torch.uint8).view(FP8)
    data = codes[:, None].repeat(1, 16)
    matrix = Matrix(format="fp8", n=256, k=16, data=data, scales=torch.ones(2, 1), block=(128, 128))
    out, compared = torch.empty(1, 256), codes.float().isfinite() | (not fnuz)  # e4m3fnuz has numbers for these NaNs.
    inputs.ops.linear(torch.eye(16)[:1], inputs.ops.pack(to_fnuz(matrix) if fnuz else matrix), out)
    torch.testing.assert_close(out[0, compared], codes.float()[compared], rtol=0, atol=0, equal_nan=True)


@on(INTERPRETER)
def test_bytes_are_rounded_as_fp8_is(inputs, old_card):
    test_rowwise.test_store_rounds_to_fp8_exactly(inputs)


@on(INTERPRETER)
@pytest.mark.parametrize("format", ["dense", "fp8", "int8", "mxfp4"])
def test_linear(inputs, old_card, format):
    inputs = half_precision(inputs)
    weight, x = inputs.matrix(Weight(format, 40, 672)), inputs.normal(35, 672)
    out, expected, last = (inputs.output(num_rows, 40, dtype=F32) for num_rows in (35, 35, 1))
    inputs.reference.linear(x, weight["rows"], expected)
    inputs.ops.linear(x, weight[inputs.ops.layout], out)
    inputs.ops.linear(x[-1:], weight[inputs.ops.layout], last)
    assert_close(out, expected, TOLERANCE[F16])
    assert_same_bits(last, out[-1:])


@on(INTERPRETER)
def test_experts_have_the_same_bits_in_each_form_of_fp8(inputs, monkeypatch):
    parts = [
        [inputs.matrix(Weight("fp8", 32, 32, groups=groups, gated=groups == 2))["rows"] for _ in range(2)]
        for groups in (2, 1)
    ]
    x, ids, weights = inputs.normal(2, 32), inputs.tensor([[0, 1], [1, 0]]), inputs.uniform(0, 1, 2, 2)

    def run(stage):
        experts, out = Experts.of(*([inputs.ops.pack(stage(m)) for m in part] for part in parts)), torch.empty(2, 32)
        inputs.ops.experts(x, experts, ids, weights, out)
        return out

    expected = run(lambda matrix: matrix)
    monkeypatch.setattr(card, "current", lambda: card.Card("gfx942", 304, has_e4m3fn=False))
    assert expected.isfinite().all()
    assert_same_bits(run(lambda matrix: matrix), expected)
    assert_same_bits(run(to_fnuz), expected)


@on(INTERPRETER)
def test_attention_reads_an_fp8_cache_in_short_blocks(inputs, old_card, monkeypatch):
    rows = inputs.rows([Run(0, 140, 2), Run(1, 17)])
    cache, q = Stream(inputs, Cache(48, 32), 160).paged(rows, 16), inputs.normal(len(rows), 4, 48)
    spread, walked, expected = (inputs.output(len(rows), 4, 32) for _ in range(3))
    inputs.reference.latent_attention(q, cache, rows, 0.3, expected)
    inputs.ops.latent_attention(q, cache, rows, 0.3, spread)
    monkeypatch.setattr("lockstep.ops.cuda.attention.SPREAD_BYTES", 0)
    inputs.ops.latent_attention(q, cache, rows, 0.3, walked)
    assert_close(spread, expected, TOLERANCE[F32])
    assert_same_bits(walked, spread)


@on(INTERPRETER)
def test_only_a_card_that_was_never_run_gets_a_warning(inputs, monkeypatch, caplog):
    load_ops("cuda", inputs.device, F32)
    assert not caplog.messages
    monkeypatch.setattr(card, "current", lambda: card.Card("gfx942", 304, has_e4m3fn=False))
    load_ops("cuda", inputs.device, F32, fnuz=True)
    (warning,) = caplog.messages
    assert "never been run on gfx942" in warning


@pytest.mark.parametrize(("backend", "arch", "name"), [("cuda", 75, "sm_75"), ("hip", "gfx90a", "gfx90a")])
def test_an_older_card_is_refused(backend, arch, name, monkeypatch):
    driver = SimpleNamespace(get_current_target=lambda: SimpleNamespace(backend=backend, arch=arch))
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    monkeypatch.setattr(triton.runtime, "driver", SimpleNamespace(active=driver))
    with pytest.raises(EngineError, match=f"not {name}"):
        card.current.__wrapped__()
