// ggml's block types, as lockstep/gguf/types.py lists them.
#pragma once

#include <string_view>

namespace lockstep {

struct BlockType {
  std::string_view name;
  int values, bytes;  // Of one block.
  bool has_codebook = false;
  int grid_entries = 0;  // In its codebook.
};

inline constexpr BlockType kBlockTypes[] = {
    {"Q4_0", 32, 18},
    {"Q4_1", 32, 20},
    {"Q5_0", 32, 22},
    {"Q5_1", 32, 24},
    {"Q8_0", 32, 34},
    {"Q2_K", 256, 84},
    {"Q3_K", 256, 110},
    {"Q4_K", 256, 144},
    {"Q5_K", 256, 176},
    {"Q6_K", 256, 210},
    {"IQ1_S", 256, 50, true, 2048},
    {"IQ1_M", 256, 56, true, 2048},
    {"IQ2_XXS", 256, 66, true, 256},
    {"IQ2_XS", 256, 74, true, 512},
    {"IQ2_S", 256, 82, true, 1024},
    {"IQ3_XXS", 256, 98, true, 256},
    {"IQ3_S", 256, 110, true, 512},
    {"IQ4_NL", 32, 18, true},
    {"IQ4_XS", 256, 136, true},
    {"MXFP4", 32, 17},
};

constexpr int kNoBlockType = -1;

// The index of a type in kBlockTypes.
constexpr int find_block_type(std::string_view name) {
  int index = 0;
  for (const BlockType& type : kBlockTypes) {
    if (type.name == name) return index;
    ++index;
  }
  return kNoBlockType;
}

// A codebook is 16 signed values, repeated to fill these bytes, and then a grid. See lockstep/ops/cpu/codebooks.py.
constexpr int kCodebookValueBytes = 64;

}  // namespace lockstep
