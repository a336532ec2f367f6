"""The logic of the kernels with the tiles and the FP8 conversions of cards other than Hopper."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from lockstep.bench.shapes import write_config
from lockstep.ops import load_ops
from lockstep.ops.types import Experts, HeadRotation, Matrix, Window
from lockstep.protocol.errors import EngineError
from lockstep.self_check.kernels import needs_kernel_check
from lockstep.weights.reshape import to_fnuz
from tests.ops import test_rowwise
from tests.ops.checks import REAL, TOLERANCE, assert_close, assert_same_bits, cases, on
from tests.ops.inputs import (
    BACK_ENDS,
    BF16,
    F16,
    F32,
    FP8,
    PADDING,
    Cache,
    Inputs,
    Run,
    Stream,
    Weight,
    v41_entries,
    v41_window,
)
from tests.ops.test_attention import some_visible

triton = pytest.importorskip("triton")

from lockstep.ops.cuda import card  # noqa: E402
from lockstep.ops.cuda.ampere import floats  # noqa: E402

INTERPRETER = ("interpreter",)
EMULATOR = ("emulator",)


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


@cases(
    slow_dense=(EMULATOR, Weight("dense", 40, 672)),
    fp8=(EMULATOR, Weight("fp8", 136, 640)),
    slow_mxfp4=(EMULATOR, Weight("mxfp4", 40, 1408)),
    slow_heads=(EMULATOR, Weight("fp8", 128, 128, groups=2)),
)
def test_the_cuda_kernel_multiplies_alike_in_any_batch(inputs, old_card, case):
    inputs = Inputs(load_ops("cuda", inputs.device, BF16), BACK_ENDS["emulator"].effort)
    weight = inputs.matrix(case)
    assert floats.takes(weight[inputs.ops.layout], BF16)
    heads = (case.groups,) if case.groups > 1 else ()
    x = inputs.normal(35, *heads, case.k)
    out, expected, last = (inputs.output(num_rows, *heads, case.n, dtype=F32) for num_rows in (35, 35, 3))
    inputs.reference.linear(x, weight["rows"], expected)
    inputs.ops.linear(x, weight[inputs.ops.layout], out)
    inputs.ops.linear(x[-3:], weight[inputs.ops.layout], last)
    inputs.assert_margins_intact()
    assert_close(out, expected, TOLERANCE[F32])
    assert_same_bits(last, out[-3:])


@cases(slow_mxfp4=(EMULATOR, "mxfp4"), slow_fp8=(EMULATOR, "fp8"))
def test_the_cuda_kernel_computes_experts_alike_sorted_or_not(inputs, old_card, case):
    inputs = Inputs(load_ops("cuda", inputs.device, BF16), BACK_ENDS["emulator"].effort)
    gate_ups = [inputs.matrix(Weight(case, 128, 128, groups=2, gated=True)) for _ in range(3)]
    downs = [inputs.matrix(Weight(case, 128, 128)) for _ in range(3)]
    x = inputs.normal(65, 128)
    ids = inputs.distinct(3, 65, 2)
    ids[::5, 0] = -1
    weights = inputs.uniform(0.1, 1, 65, 2)

    def run(ops, num_rows):
        experts = Experts.of([matrix[ops.layout] for matrix in gate_ups], [matrix[ops.layout] for matrix in downs])
        out = inputs.output(num_rows, 128)
        ops.experts(x[:num_rows], experts, ids[:num_rows], weights[:num_rows], out, None, 2.0)
        return out

    whole = run(inputs.ops, 65)
    assert_close(whole, run(inputs.reference, 65), TOLERANCE[BF16])
    assert_same_bits(run(inputs.ops, 3), whole[:3])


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


@cases(
    v4=(EMULATOR, (19, Cache(512, 448, 4), Cache(512, 448))),
    slow_v41=(EMULATOR, (5, v41_entries(512, 4), v41_window(512))),
    v4_on_a_gpu=(REAL, (64, Cache(512, 448, 4), Cache(512, 448))),
    v41_on_a_gpu=(REAL, (64, v41_entries(512, 4), v41_window(512))),
)
def test_narrow_attention_has_hoppers_bits_in_both_schedules(inputs, case, monkeypatch):
    heads, key_format, window_format = case
    rows = inputs.rows([Run(0, 390, 2), PADDING, Run(1, 2)])
    keys, recent = (Stream(inputs, format, 400).paged(rows, 16) for format in (key_format, window_format))
    selected = some_visible(rows, 4, 80, inputs.uniform(0, 1, 257, 100))
    q, sinks = inputs.normal(len(rows), heads, 512), inputs.uniform(0, 6, heads)
    rotation = HeadRotation(inputs.rope(448, 32), inputs.rope(448, 32, sign=-1), inputs.norm(512, weight=False))

    def run(ops):
        out = inputs.output(len(rows), heads, 512)
        ops.sparse_attention(q.clone(), rows, 0.08, out, Window(recent, 70), keys, selected, sinks, rotation)
        return out[rows.slots >= 0]

    monkeypatch.setattr("lockstep.ops.cuda.hopper.narrow._MOST_HEADS", heads)
    on_hopper = run(inputs.ops)
    assert_close(on_hopper, run(inputs.reference), TOLERANCE[inputs.dtype])
    small_card = replace(card.current(), num_sms=16, is_made_portable=True)  # So a CUDA block takes several blocks.
    monkeypatch.setattr(card, "current", lambda: small_card)
    assert_same_bits(run(inputs.ops), on_hopper)
    monkeypatch.setattr("lockstep.ops.cuda.hopper.narrow.NARROW_SPREAD_TILES", 0)
    assert_same_bits(run(inputs.ops), on_hopper)


@on(INTERPRETER)
def test_only_a_card_that_was_never_run_gets_a_warning(inputs, monkeypatch, caplog):
    load_ops("cuda", inputs.device, F32)
    assert not caplog.messages
    monkeypatch.setattr(card, "current", lambda: card.Card("gfx942", 304, has_e4m3fn=False))
    load_ops("cuda", inputs.device, F32, fnuz=True)
    (warning,) = caplog.messages
    assert "never been run on gfx942" in warning


@on(INTERPRETER)
def test_the_switch_gives_a_hopper_the_portable_forms_and_another_name(inputs, monkeypatch, request):
    request.addfinalizer(card.current.cache_clear)
    monkeypatch.setenv("DISABLE_MMA_V3", "0")  # So that it is put back.
    matrix = Matrix(format="dense", n=64, k=128, data=torch.zeros(64, 128, dtype=BF16))
    tuned = load_ops("cuda", inputs.device, BF16)
    assert tuned.pack(matrix).tiled and not needs_kernel_check(tuned)
    portable = load_ops("cuda", inputs.device, BF16, portable=True)
    assert not portable.pack(matrix).tiled and needs_kernel_check(portable)
    assert portable.hardware == f"{tuned.hardware}, portable"  # Which is part of the fingerprint.


@pytest.mark.gpu
@pytest.mark.parametrize("module", ["matrices", "experts", "attention", "rowwise", "tokens", "engram", "cuda_blocks"])
def test_the_portable_forms_pass_the_gpus_tests_at_published_dimensions(module):
    """The switch holds for a whole process."""
    script = (
        "import sys, pytest; from lockstep.ops.cuda import card; card.use_portable_forms(); sys.exit(pytest.main())"
    )
    command = [sys.executable, "-c", script, "-q", "-m", "gpu", f"tests/ops/test_{module}.py"]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[2])


@pytest.mark.gpu
@pytest.mark.parametrize("shape", ["v2-lite", "v3.2", "v4-flash", "v4-flash-q2"])
def test_the_portable_forms_keep_the_promise_at_published_dimensions(shape, tmp_path):
    folder = write_config(shape, tmp_path, num_hidden_layers=4, n_routed_experts=32)
    flags = ["--load-format", "dummy", "--skip-tokenizer-init", "--portable-gpu-kernels", "--json"]
    flags += ["--max-total-tokens", "64k"]  # Or it would take all the memory that tests beside it need.
    report = json.loads(subprocess.check_output([sys.executable, "-m", "lockstep", "verify", str(folder), *flags]))
    assert report["ok"] and "_portable" in report["fingerprint"]


@pytest.mark.parametrize(("backend", "arch", "name"), [("cuda", 75, "sm_75"), ("hip", "gfx90a", "gfx90a")])
def test_an_older_card_is_refused(backend, arch, name, monkeypatch):
    driver = SimpleNamespace(get_current_target=lambda: SimpleNamespace(backend=backend, arch=arch))
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    monkeypatch.setattr(triton.runtime, "driver", SimpleNamespace(active=driver))
    with pytest.raises(EngineError, match=f"not {name}"):
        card.current.__wrapped__()
