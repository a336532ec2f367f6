"""The few tensors that a model needs, and that are no single run of bytes in a GGUF file. Each is derived exactly."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from lockstep.gguf.file import GgufFile
from lockstep.gguf.keys import Config
from lockstep.gguf.types import BLOCK_TYPES
from lockstep.ops.reference.blocks import decode_blocks
from lockstep.ops.types import TABLE_GROUP
from lockstep.weights.checkpoint import Header, Index

_LARGEST_FP8 = 448
_TABLE_CHUNK_ROWS = 1 << 12


class Entry(NamedTuple):
    header: Header
    read: Callable[[Index], Tensor]  # As `Checkpoint.read` does.

    def values(self) -> Tensor:
        stored = self.read(())
        return decode_blocks(stored, self.header.block_type) if self.header.block_type else stored


def derive_tensors(entries: dict[str, Entry], file: GgufFile, config: Config) -> None:
    """Replace the tensors that the models cannot take as they are."""
    for name, entry in list(entries.items()):
        prefix, _, last = name.removesuffix(".weight").rpartition(".")
        is_matrix = len(entry.header.shape) == 2
        if last == "eh_proj" and prefix.startswith("mtp.") and is_matrix:
            parts = _split_inputs(entry)
        elif last == "kv_b_proj" and entry.header.block_type and f"{prefix}.k_b_proj.weight" not in entries:
            parts = _absorb(entry, file, config)
        elif last == "embed" and prefix.endswith(".engram") and is_matrix:
            parts = _fp8_table(entry, file)
        elif last == "q_weight":  # The file has the product of the two.
            parts = {"q_weight": entry, "k_weight": _constant(torch.ones(()).expand(entry.header.shape))}
        else:
            continue
        del entries[name]
        entries |= {f"{prefix}.{part_name}": part for part_name, part in parts.items()}
    if file.architecture == "deepseek41":
        numbers = file.get("deepseek41.engram.token_map", list[int])
        if not all(0 <= number < len(numbers) for number in numbers):
            raise file.error("deepseek41.engram.token_map has a number outside the vocabulary")
        entries["folded_tokens"] = _constant(torch.tensor(numbers, dtype=torch.int32))


def _constant(values: Tensor) -> Entry:
    return Entry(Header(values.dtype, tuple(values.shape)), lambda index: values[index])


def _split_inputs(joined: Entry) -> dict[str, Entry]:
    """MTP's two projections. They are decoded if the cut between them falls inside a block."""
    n, k = joined.header.shape
    block_type = joined.header.block_type
    is_cut_whole = block_type is None or k % (2 * BLOCK_TYPES[block_type].block_values) == 0
    header = joined.header._replace(shape=(n, k // 2)) if is_cut_whole else Header(torch.float32, (n, k // 2))

    def half(number: int) -> Entry:
        def read(index: Index) -> Tensor:
            whole = joined.read(()) if is_cut_whole else joined.values()
            return whole.chunk(2, dim=1)[number][index]

        return Entry(header, read)

    return {"e_proj.weight": half(0), "h_proj.weight": half(1)}


def _absorb(kv_b: Entry, file: GgufFile, config: Config) -> dict[str, Entry]:
    """For files of early 2025. The keys' half is used transposed, across its blocks, so it alone is decoded."""
    num_heads = config.get("num_attention_heads")
    nope = config["qk_nope_head_dim"]
    value = config["v_head_dim"]
    shape = kv_b.header.shape
    if not isinstance(num_heads, int) or min(nope, value) <= 0 or shape[:-1] != (num_heads * (nope + value),):
        raise file.error(f"attn_kv_b has the shape {list(shape)}, which its keys do not explain")
    latent = shape[1]

    def keys(index: Index) -> Tensor:
        by_head = kv_b.values().view(num_heads, nope + value, latent)
        return by_head[:, :nope].transpose(1, 2).flatten(0, 1)[index]

    def values(index: Index) -> Tensor:
        by_head = kv_b.read(()).view(num_heads, nope + value, -1)
        return by_head[:, nope:].flatten(0, 1)[index]

    return {
        "k_b_proj.weight": Entry(Header(torch.float32, (num_heads * latent, nope)), keys),
        "v_b_proj.weight": Entry(kv_b.header._replace(shape=(num_heads * value, latent)), values),
    }


def _fp8_table(table: Entry, file: GgufFile) -> dict[str, Entry]:
    """Engram's table, which the converter has widened from FP8. Scaling each group as far up as it goes undoes that."""
    num_rows, width = table.header.shape
    if table.header.block_type or width % TABLE_GROUP:
        raise file.error(
            f"Engram's tables are {table.header.block_type or 'misshapen'}, and only BF16 or F32 ones are supported; "
            "llama-quantize keeps them with --tensor-type per_layer_token_embd=bf16"
        )

    def narrow(rows: Tensor) -> tuple[Tensor, Tensor]:
        groups = rows.float().unflatten(1, (-1, TABLE_GROUP))
        peaks = groups.abs().amax(dim=2, keepdim=True)
        exponents = torch.log2(peaks / _LARGEST_FP8).ceil().clamp(min=-126)
        scaled = groups * torch.exp2(-exponents)
        codes = scaled.to(torch.float8_e4m3fn)
        if not torch.equal(codes.float(), scaled):
            raise file.error("Engram's tables hold values that were not converted from DeepSeek's FP8")
        return codes.view(torch.uint8).flatten(1), (exponents + 127).to(torch.uint8).flatten(1)

    def part(number: int, dtype: torch.dtype, part_width: int) -> Entry:
        def read(index: Index) -> Tensor:
            rows = table.read(index[:1])
            out = torch.empty(len(rows), part_width, dtype=torch.uint8)
            for chunk, out_chunk in zip(rows.split(_TABLE_CHUNK_ROWS), out.split(_TABLE_CHUNK_ROWS), strict=True):
                out_chunk.copy_(narrow(chunk)[number])
            return out.view(dtype)[(slice(None), *index[1:])]

        return Entry(Header(dtype, (num_rows, part_width)), read)

    return {
        "embed.weight": part(0, torch.float8_e4m3fn, width),
        "embed.scale": part(1, torch.float8_e8m0fnu, width // TABLE_GROUP),
    }
