"""`python -m benchmarks.synthetic_gguf`: some layers of V4-Flash with random weights, which llama.cpp can serve too.

Experts are in MXFP4, and the other large matrices in Q8_0. Every layer routes by a random table of token ids, so the
same tokens choose the same experts in any engine. The vocabulary is cut in proportion to the layers.
"""

import math
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from lockstep.bench.shapes import SHAPES
from lockstep.cli import run_command
from lockstep.cli.command_parser import CommandParser, number

PROG = "python -m benchmarks.synthetic_gguf"
_SUMMARY = "Write a GGUF file with some layers of V4-Flash and random weights."
_STREAMS = 4  # Of the hyper-connections.
_MIXES = _STREAMS * (_STREAMS + 2)


class _Tensor(NamedTuple):
    name: str
    type: Type
    shape: tuple[int, ...]


def run(arguments: list[str]) -> int:
    config = SHAPES["v4-flash"]
    all_layers = config["num_hidden_layers"]
    parser = CommandParser(PROG, _SUMMARY)
    add = parser.flag_group("the file")
    add("--output", type=Path, required=True, metavar="FILE", help="Must not exist.")
    add("--layers", type=number(int, 1, all_layers), default=7, help="Each takes 3.6 GB.")
    flags = parser.parse(arguments)
    if flags.output.exists() or not flags.output.parent.is_dir():
        parser.error(f"--output: cannot make a new file at {flags.output}")
    vocab_size = config["vocab_size"] * flags.layers // all_layers // 128 * 128
    write(flags.output, config | {"num_hidden_layers": flags.layers, "vocab_size": vocab_size})
    return 0


def write(path: Path, config: dict[str, Any]) -> None:
    writer = gguf.GGUFWriter(path, "deepseek4")
    _add_dimensions(writer, config)
    _add_tokenizer(writer, config["vocab_size"])
    rng = np.random.default_rng(0)
    weights = cache(lambda kind, shape: _random_weights(rng, kind, shape))  # Tensors of one shape are equal.
    for name, kind, shape in _tensors(config):
        if kind == Type.I32:
            ranks = rng.random((config["vocab_size"], config["n_routed_experts"])).argsort()
            writer.add_tensor(name, ranks[:, : shape[1]].astype(np.int32))
        else:
            writer.add_tensor(name, weights(kind, shape), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _random_weights(rng: np.random.Generator, kind: Type, shape: tuple[int, ...]) -> np.ndarray:
    """A matrix keeps the size of its inputs, and a vector is all ones."""
    if len(shape) == 1:
        return np.ones(shape, np.float32)
    values = rng.standard_normal(shape[-2:], np.float32) / np.float32(math.sqrt(shape[-1]))
    matrix = gguf.quantize(values, kind)
    return np.tile(matrix, (*shape[:-2], 1, 1))


def _add_dimensions(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    num_layers = config["num_hidden_layers"]
    integers = {
        "block_count": num_layers,
        "hash_layer_count": num_layers,
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "embedding_length_out": _STREAMS * config["hidden_size"],
        "attention.head_count": config["num_attention_heads"],
        "attention.head_count_kv": 1,
        "attention.key_length": config["head_dim"],
        "attention.value_length": config["head_dim"],
        "attention.q_lora_rank": config["q_lora_rank"],
        "attention.sliding_window": config["sliding_window"],
        "attention.output_group_count": config["o_groups"],
        "attention.output_lora_rank": config["o_lora_rank"],
        "attention.indexer.head_count": config["index_n_heads"],
        "attention.indexer.key_length": config["index_head_dim"],
        "attention.indexer.top_k": config["index_topk"],
        "rope.dimension_count": config["qk_rope_head_dim"],
        "rope.scaling.original_context_length": config["rope_scaling"]["original_max_position_embeddings"],
        "expert_count": config["n_routed_experts"],
        "expert_used_count": config["num_experts_per_tok"],
        "expert_shared_count": 1,
        "expert_feed_forward_length": config["moe_intermediate_size"],
        "expert_gating_func": 4,  # The square root of softplus.
        "hyper_connection.count": _STREAMS,
        "hyper_connection.sinkhorn_iterations": 20,
    }
    floats = {
        "attention.layer_norm_rms_epsilon": 1e-6,
        "attention.compress_rope_freq_base": config["compress_rope_theta"],
        "rope.freq_base": 10000,
        "rope.scaling.factor": config["rope_scaling"]["factor"],
        "expert_weights_scale": config["routed_scaling_factor"],
        "hyper_connection.epsilon": 1e-6,
    }
    for key, value in integers.items():
        writer.add_uint32(f"deepseek4.{key}", value)
    for key, value in floats.items():
        writer.add_float32(f"deepseek4.{key}", value)
    writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
    writer.add_expert_weights_norm(True)
    writer.add_array("deepseek4.attention.compress_ratios", config["compress_ratios"][:num_layers])
    for key in ("swiglu_clamp_exp", "swiglu_clamp_shexp"):
        writer.add_array(f"deepseek4.{key}", [config["swiglu_limit"]] * num_layers)


def _add_tokenizer(writer: gguf.GGUFWriter, vocab_size: int) -> None:
    """Two special tokens, ASCII's visible characters, and then numbers."""
    special = ["<s>", "</s>"]
    characters = [chr(code) for code in range(ord("!"), ord("~") + 1)]
    numbers = [str(10 + index) for index in range(vocab_size - len(special) - len(characters))]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(special + characters + numbers)
    writer.add_token_types(
        [gguf.TokenType.CONTROL] * len(special) + [gguf.TokenType.NORMAL] * (vocab_size - len(special))
    )
    writer.add_token_merges(["1 0"])
    writer.add_bos_token_id(0)
    writer.add_eos_token_id(1)


def _tensors(config: dict[str, Any]) -> Iterator[_Tensor]:
    hidden = config["hidden_size"]
    yield _Tensor("token_embd.weight", Type.BF16, (config["vocab_size"], hidden))
    yield _Tensor("output.weight", Type.Q8_0, (config["vocab_size"], hidden))
    yield _Tensor("output_norm.weight", Type.F32, (hidden,))
    yield from _hyper_connection("output_hc", hidden, num_mixes=_STREAMS, num_scales=1)
    for layer in range(config["num_hidden_layers"]):
        for tensor in (*_attention(config, config["compress_ratios"][layer]), *_experts(config)):
            yield tensor._replace(name=f"blk.{layer}.{tensor.name}")


def _hyper_connection(name: str, hidden: int, num_mixes: int = _MIXES, num_scales: int = 3) -> Iterator[_Tensor]:
    yield _Tensor(f"{name}_fn.weight", Type.F32, (num_mixes, _STREAMS * hidden))
    yield _Tensor(f"{name}_base.weight", Type.F32, (num_mixes,))
    yield _Tensor(f"{name}_scale.weight", Type.F32, (num_scales,))


def _attention(config: dict[str, Any], ratio: int) -> Iterator[_Tensor]:
    hidden = config["hidden_size"]
    q_rank = config["q_lora_rank"]
    head_dim = config["head_dim"]
    all_heads = config["num_attention_heads"] * head_dim
    all_groups = config["o_groups"] * config["o_lora_rank"]
    yield from _hyper_connection("hc_attn", hidden)
    yield _Tensor("attn_norm.weight", Type.F32, (hidden,))
    yield _Tensor("attn_sinks.weight", Type.F32, (config["num_attention_heads"],))
    yield _Tensor("attn_q_a.weight", Type.Q8_0, (q_rank, hidden))
    yield _Tensor("attn_q_a_norm.weight", Type.F32, (q_rank,))
    yield _Tensor("attn_q_b.weight", Type.Q8_0, (all_heads, q_rank))
    yield _Tensor("attn_kv.weight", Type.Q8_0, (head_dim, hidden))
    yield _Tensor("attn_kv_a_norm.weight", Type.F32, (head_dim,))
    yield _Tensor("attn_output_a.weight", Type.Q8_0, (all_groups, all_heads // config["o_groups"]))
    yield _Tensor("attn_output_b.weight", Type.Q8_0, (hidden, all_groups))
    if ratio:
        yield from _compressor("attn_compressor", hidden, head_dim, ratio)
    if ratio == 4:
        num_heads = config["index_n_heads"]
        yield from _compressor("indexer_compressor", hidden, config["index_head_dim"], ratio)
        yield _Tensor("indexer.proj.weight", Type.BF16, (num_heads, hidden))
        yield _Tensor("indexer.attn_q_b.weight", Type.Q8_0, (num_heads * config["index_head_dim"], q_rank))


def _compressor(name: str, hidden: int, head_dim: int, ratio: int) -> Iterator[_Tensor]:
    width = 2 * head_dim if ratio == 4 else head_dim  # Groups of 4 positions overlap.
    yield _Tensor(f"{name}_kv.weight", Type.Q8_0, (width, hidden))
    yield _Tensor(f"{name}_gate.weight", Type.Q8_0, (width, hidden))
    yield _Tensor(f"{name}_ape.weight", Type.F32, (ratio, width))
    yield _Tensor(f"{name}_norm.weight", Type.F32, (head_dim,))


def _experts(config: dict[str, Any]) -> Iterator[_Tensor]:
    hidden = config["hidden_size"]
    inner = config["moe_intermediate_size"]
    num_experts = config["n_routed_experts"]
    yield from _hyper_connection("hc_ffn", hidden)
    yield _Tensor("ffn_norm.weight", Type.F32, (hidden,))
    yield _Tensor("ffn_gate_inp.weight", Type.BF16, (num_experts, hidden))
    yield _Tensor("ffn_gate_tid2eid.weight", Type.I32, (config["vocab_size"], config["num_experts_per_tok"]))
    for part, shape in {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)}.items():
        yield _Tensor(f"ffn_{part}_shexp.weight", Type.Q8_0, shape)
        yield _Tensor(f"ffn_{part}_exps.weight", Type.MXFP4, (num_experts, *shape))


if __name__ == "__main__":
    sys.exit(run_command(PROG, run, sys.argv[1:]))
