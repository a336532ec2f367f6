"""ggml's tensor types. A block type keeps each few weights of a row, with their scales, in a fixed number of bytes."""

from typing import Literal, NamedTuple

BlockType = Literal[
    "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0",
    "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K",
    "IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "IQ4_NL", "IQ4_XS",
    "MXFP4",
]  # fmt: skip


class TensorType(NamedTuple):
    name: str
    id: int
    block_values: int
    block_bytes: int
    scale_offsets: tuple[int, ...] = ()  # Of the float16 scales in a block. MXFP4 and IQ1_M spell theirs otherwise.

    def bytes_of(self, num_values: int) -> int:
        return num_values // self.block_values * self.block_bytes


def _by_name(*types: TensorType) -> dict[str, TensorType]:
    return {tensor_type.name: tensor_type for tensor_type in types}


PLAIN_TYPES = _by_name(
    TensorType("F32", 0, 1, 4),
    TensorType("F16", 1, 1, 2),
    TensorType("I32", 26, 1, 4),
    TensorType("I64", 27, 1, 8),
    TensorType("BF16", 30, 1, 2),
)
BLOCK_TYPES = _by_name(
    TensorType("Q4_0", 2, 32, 18, (0,)),
    TensorType("Q4_1", 3, 32, 20, (0, 2)),
    TensorType("Q5_0", 6, 32, 22, (0,)),
    TensorType("Q5_1", 7, 32, 24, (0, 2)),
    TensorType("Q8_0", 8, 32, 34, (0,)),
    TensorType("Q2_K", 10, 256, 84, (80, 82)),
    TensorType("Q3_K", 11, 256, 110, (108,)),
    TensorType("Q4_K", 12, 256, 144, (0, 2)),
    TensorType("Q5_K", 13, 256, 176, (0, 2)),
    TensorType("Q6_K", 14, 256, 210, (208,)),
    TensorType("IQ2_XXS", 16, 256, 66, (0,)),
    TensorType("IQ2_XS", 17, 256, 74, (0,)),
    TensorType("IQ3_XXS", 18, 256, 98, (0,)),
    TensorType("IQ1_S", 19, 256, 50, (0,)),
    TensorType("IQ4_NL", 20, 32, 18, (0,)),
    TensorType("IQ3_S", 21, 256, 110, (0,)),
    TensorType("IQ2_S", 22, 256, 82, (0,)),
    TensorType("IQ4_XS", 23, 256, 136, (0,)),
    TensorType("IQ1_M", 29, 256, 56),
    TensorType("MXFP4", 39, 32, 17),
)
TYPE_OF_ID = {tensor_type.id: tensor_type for tensor_type in (PLAIN_TYPES | BLOCK_TYPES).values()}

# Types that are only refused by name.
_OTHER_NAMES = {
    4: "Q4_2", 5: "Q4_3", 9: "Q8_1", 15: "Q8_K", 24: "I8", 25: "I16", 28: "F64", 31: "Q4_0_4_4", 32: "Q4_0_4_8",
    33: "Q4_0_8_8", 34: "TQ1_0", 35: "TQ2_0", 36: "IQ4_NL_4_4", 37: "IQ4_NL_4_8", 38: "IQ4_NL_8_8", 40: "NVFP4",
    41: "Q1_0", 42: "Q2_0 (or an early fork's FP8)", 43: "F8_E4M3",
}  # fmt: skip
_IK_NAMES = {
    133: "Q6_0", 134: "IQ1_BN", 135: "IQ2_BN", 137: "IQ2_K", 138: "IQ3_K", 139: "IQ4_K", 140: "IQ5_K", 141: "IQ6_K",
    144: "IQ4_KS", 145: "IQ2_KS", 146: "IQ4_KSS", 151: "Q8_KV", 152: "IQ5_KS", 153: "IQ2_KT", 154: "IQ3_KT",
    155: "IQ4_KT", 156: "IQ3_KS", 157: "IQ2_KL", 158: "IQ1_KT",
}  # fmt: skip
_IK_INTERLEAVED = 200  # ik_llama.cpp adds this to a type's id when it interleaves 4 or 8 rows.
_IK_EIGHT_ROWS = ("Q4_0", "Q8_0", "IQ4_XS")


def describe_unsupported(type_id: int) -> str:
    if type_id in _OTHER_NAMES:
        return f"the type {_OTHER_NAMES[type_id]}"
    if type_id in _IK_NAMES:
        return f"ik_llama.cpp's private type {_IK_NAMES[type_id]}"
    plain_id = type_id - _IK_INTERLEAVED
    plain_name = TYPE_OF_ID[plain_id].name if plain_id in TYPE_OF_ID else _IK_NAMES.get(plain_id)
    if plain_name:
        return f"ik_llama.cpp's private type {plain_name}_R{8 if plain_name in _IK_EIGHT_ROWS else 4}"
    return "an unknown type"
