"""ggml's block types: their bits, and models that mix them freely."""

import hashlib
from itertools import count, cycle

import gguf
import numpy as np
import pytest
import torch

from lockstep.gguf.file import open_gguf
from lockstep.gguf.types import BLOCK_TYPES, PLAIN_TYPES
from lockstep.ops import load_ops
from lockstep.ops.reference.matrices import dequantize
from lockstep.ops.types import Experts, Matrix
from lockstep.parallel.layout import Layout
from lockstep.protocol.errors import CheckpointError, SettingsError
from lockstep.startup.declare import declare_models
from lockstep.startup.load import load_weights
from lockstep.startup.memory.forecast import forecast
from lockstep.weights.audit import _CHUNK_BYTES, Audit, Limit
from tests.gguf import files
from tests.gguf.files import Contents, Stored, random_blocks
from tests.gguf.running import BACKENDS, assert_close, score, start_gguf, start_settings
from tests.parallel.threads import ranks


@pytest.mark.parametrize("name", BLOCK_TYPES)
def test_a_type_decodes_to_the_bits_of_ggml(name):
    file = open_gguf(files.BLOCK_TYPES)
    info = file.tensors[name]
    data = torch.frombuffer(bytearray(info.path.read_bytes()[info.offset :][: info.nbytes]), dtype=torch.uint8)
    values = dequantize(Matrix(format=name, n=16, k=512, data=data.view(16, -1))) + 0.0  # Which makes -0 positive.
    assert hashlib.sha256(values.numpy().tobytes()).hexdigest() == file.metadata[f"sha256.{name}"]


def test_the_sizes_are_those_of_ggml():
    for name, ours in (PLAIN_TYPES | BLOCK_TYPES).items():
        assert gguf.GGMLQuantizationType[name] == ours.id
        assert gguf.GGML_QUANT_SIZES[ours.id] == (ours.block_values, ours.block_bytes)


def mixed_model(first_type):
    """A V3 whose every matrix has another type than the one before it, and is wide enough for any."""
    type_names = [*BLOCK_TYPES, "F32", "F16", "BF16"]
    types = cycle(type_names[first_type:] + type_names[:first_type])
    seeds = count()

    def matrix(*shape):
        name = next(types)
        if name in BLOCK_TYPES:
            return random_blocks(name, shape, next(seeds))
        return Stored.of(np.random.default_rng(next(seeds)).normal(0, 0.07, shape), name)

    def norm():
        return Stored.of(np.random.default_rng(next(seeds)).normal(0.7, 0.1, 256))

    tensors = {"token_embd": matrix(96, 256), "output_norm": norm(), "output": matrix(96, 256)}
    for layer in range(2):
        parts = {name: norm() for name in ("attn_norm", "ffn_norm", "attn_q_a_norm", "attn_kv_a_norm")}
        parts |= {"attn_q_a": matrix(256, 256), "attn_kv_a_mqa": matrix(272, 256), "attn_q_b": matrix(2 * 272, 256)}
        parts |= {"attn_k_b": matrix(2, 256, 256), "attn_v_b": matrix(2, 256, 256), "attn_output": matrix(256, 512)}
        for suffix, stack in (("_exps", (4,)), ("_shexp", ())) if layer else (("", ()),):
            parts[f"ffn_gate{suffix}"] = matrix(*stack, 512, 256)
            parts[f"ffn_up{suffix}"] = matrix(*stack, 512, 256)
            parts[f"ffn_down{suffix}"] = matrix(*stack, 256, 512)
        if layer:
            parts["ffn_gate_inp"] = matrix(4, 256)
        tensors |= {f"blk.{layer}.{name}": part for name, part in parts.items()}
    keys = {"block_count": 2, "context_length": 256, "embedding_length": 256, "feed_forward_length": 512}
    keys |= {"leading_dense_block_count": 1, "rope.dimension_count": 16, "expert_feed_forward_length": 512}
    keys |= {"expert_count": 4, "expert_used_count": 2, "expert_shared_count": 1}
    attention = {"head_count": 2, "q_lora_rank": 256, "kv_lora_rank": 256, "key_length": 272, "value_length": 256}
    keys |= {f"attention.{name}": value for name, value in attention.items()}
    metadata = {"general.architecture": "deepseek2"} | {f"deepseek2.{name}": value for name, value in keys.items()}
    return Contents(metadata, {f"{name}.weight": tensor for name, tensor in tensors.items()})


# Between them, the rotations put each type in each place.
ROTATIONS = [pytest.param(first, marks=() if first in (0, 2) else pytest.mark.slow) for first in range(23)]


@pytest.mark.parametrize("first_type", ROTATIONS)
def test_mixed_types_match_their_decoded_weights(first_type, tmp_path):
    contents = mixed_model(first_type)
    expected = score(start_gguf(contents.decoded().write(tmp_path / "decoded.gguf"), kernel_backend="reference"))
    path = contents.write(tmp_path / "mixed.gguf")
    for backend in BACKENDS:
        assert_close(score(start_gguf(path, kernel_backend=backend, skip_self_check=False)), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("first_type", range(23))
def test_mixed_types_on_a_gpu(first_type, tmp_path):
    path = mixed_model(first_type).write(tmp_path / "mixed.gguf")
    on_gpu = start_gguf(path, device="cuda", kernel_backend="cuda", skip_self_check=False)
    assert_close(score(on_gpu), score(start_gguf(path)))


@pytest.mark.parametrize(("tp_size", "ep_size"), [(2, 1), pytest.param(4, 2, marks=pytest.mark.slow)])
def test_ranks_cut_between_blocks(tp_size, ep_size, tmp_path):
    path = mixed_model(8).write(tmp_path / "mixed.gguf")
    expected = score(start_gguf(path))
    with ranks(str(path), dtype="float32", kernel_backend=BACKENDS[-1], tp_size=tp_size, ep_size=ep_size) as core:
        assert_close(score(core), expected)


def test_a_cut_inside_a_block_is_refused():
    with pytest.raises(SettingsError, match=r"o_proj\.weight is Q4_K, whose blocks of 256 inputs.*--tp-size"):
        forecast(start_settings(files.V3, tp_size=2), gpu_bytes=None)


@pytest.mark.parametrize("backend", BACKENDS)
def test_experts_stay_packed_in_the_mapped_file(backend):
    models = declare_models(start_settings(files.V4), Layout())
    load_weights(models, load_ops(backend, torch.device("cpu"), torch.float32, 1), [0] * 4)
    mapped = [line.split()[0].split("-") for line in open("/proc/self/maps") if files.V4.name in line]  # noqa: SIM115
    layers = [weight.value for weight in models.target.weights if isinstance(weight.value, Experts)]
    assert len(layers) == 4
    for experts in layers:
        assert experts.gate_up[0].nbytes == 2 * 64 * 128 // 32 * 17
        for address in experts.addresses[:, :3].flatten().tolist():
            assert any(int(start, 16) <= address < int(stop, 16) for start, stop in mapped)


@pytest.mark.parametrize("name", BLOCK_TYPES)
@pytest.mark.parametrize("row", [0, -1])
def test_the_audit_finds_the_scales_of_every_type(name, row):
    """The matrix is longer than one of the audit's chunks."""
    num_rows = 3000 + _CHUNK_BYTES // BLOCK_TYPES[name].bytes_of(2048)
    stored = random_blocks(name, (num_rows, 2048), seed=0)
    with Audit() as audit:
        audit.add("w", (), torch.from_numpy(stored.data), Limit(), name)
    stored.data[row, -BLOCK_TYPES[name].block_bytes :] = 0xFF
    with pytest.raises(CheckpointError, match=r"a scale of w .*not finite"), Audit() as audit:
        audit.add("w", (), torch.from_numpy(stored.data), Limit(), name)


def test_a_scale_that_is_not_finite_is_refused(tmp_path):
    contents = mixed_model(0)
    damaged = random_blocks("Q6_K", (256, 512), seed=0)
    damaged.data[200, 209] = 0x7C
    contents.tensors["blk.0.ffn_down.weight"] = damaged
    with pytest.raises(CheckpointError, match=r"a scale of model\.layers\.0\.mlp\.down_proj\.weight.*not finite"):
        start_gguf(contents.write(tmp_path / "damaged.gguf"))


def test_dummy_weights_have_the_types_of_the_file(tmp_path):
    core = start_gguf(mixed_model(0).write(tmp_path / "mixed.gguf"), load_format="dummy", skip_self_check=False)
    assert np.isfinite(score(core)).all()


def test_a_quantised_file_is_not_quantised_again():
    with pytest.raises(SettingsError, match="--quantization int8: the file is in"):
        start_gguf(files.V32, quantization="int8")
