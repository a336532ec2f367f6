// A decoder for each of ggml's block types.
//
// Lanes are outputs, as in every product here. A decoder gets one block of each of kLanes rows, and reads like scalar
// code. `slice(block, i)` gives the block's i-th 32 weights, as integer codes under float scales.
#pragma once

#include "../simd/vector.h"

namespace lockstep::LEVEL {

constexpr int kSlice = 32;
constexpr int kQuads = kSlice / 4;  // A quad is four codes in one word.

enum class Codes {
  narrow,       // From -64 to 63, plus kNarrowBias.
  wide,         // From -128 to 127, plus kWideBias.
  with_offset,  // From 0 to 31. The weight has an offset too.
};

// A weight is its code times the scale of its span, plus that span's offset if there is one. Both steps give ggml's
// bits.
template <Codes C, int Spans>
struct Slice {
  static constexpr Codes kCodes = C;
  static constexpr int kSpans = Spans;
  static constexpr bool kHasOffset = C == Codes::with_offset;
  static constexpr int kBias = C == Codes::narrow ? kNarrowBias : C == Codes::wide ? kWideBias : 0;

  Words quads[kQuads];
  Floats scales[Spans];
  Floats offsets[Spans];
};

using Bytes = Byte __attribute__((vector_size(sizeof(Words))));

constexpr uint32_t kEachByte = 0x01010101;

inline Floats to_float(Words small) { return __builtin_convertvector(Ints(small), Floats); }
inline Words add_to_bytes(Words quad, int amount) { return Words(Bytes(quad) + Byte(amount)); }

// `count` bits of each byte, moved from bit `first` to bit `place`.
inline Words byte_fields(Words quad, int first, int count, int place = 0) {
  const Words moved = first < place ? quad << (place - first) : quad >> (first - place);
  return moved & (((1 << count) - 1) << place) * kEachByte;
}

// Adds `amount` to each byte of quad j whose bit is set. `bits` has one for each weight of a slice.
inline Words add_where_set(Words quad, int j, Words bits, int amount) {
  const Words own_byte = (Words(lane_indices()) % 4 * 4 + j / 2) * kEachByte;
  const Words own_bits = Words{} + (0x08040201u << j % 2 * 4);
  const Bytes tested = Bytes(look_up_bytes(bits, own_byte) & own_bits);
  return Words(tested != 0 ? Bytes(quad) + Byte(amount) : Bytes(quad));
}

struct Codebook {
  Words values{};  // 16 bytes for `look_up_bytes`, with their bias.
  const uint16_t* grid = nullptr;

  Codebook(const Byte* table, int bias) {
    if (!table) return;
    values = add_to_bytes(Words(load(table)), bias);
    grid = reinterpret_cast<const uint16_t*>(table + kCodebookValueBytes);
  }
};

// A place in each lane's row. Four pointers and a stride fit in registers, where sixteen pointers would not.
struct Lanes {
  const Byte* fours[kLanes / 4];
  Index stride;

  Lanes(const Byte* first, Index stride) : stride(stride) {
    UNROLL for (int i = 0; i < kLanes / 4; ++i) fours[i] = first + 4 * i * stride;
  }

  const Byte* operator[](int lane) const { return fours[lane / 4] + lane % 4 * stride; }

  void advance(int num_bytes) {
    UNROLL for (int i = 0; i < kLanes / 4; ++i) {
      fours[i] += num_bytes;
      asm("" : "+r"(fours[i]));  // Or the compiler keeps an offset for each lane.
    }
  }
};

// Where a block keeps a scale that does not fill a word.
enum class Loose { none, first, last };

// The parts of a decoder that its type's sizes imply.
template <int TypeIndex, Codes C, int Spans, Loose Scale>
struct Decoder {
  using Out = Slice<C, Spans>;
  static constexpr int kIndex = TypeIndex;
  static constexpr BlockType kType = kBlockTypes[TypeIndex];
  static constexpr int kSlices = kType.values / kSlice;

  // One block of each lane's row. Nothing outside the blocks is read.
  struct Block {
    static constexpr int kWords = kType.bytes / 4;
    Words words[kWords];  // All but the loose scale.
    Words loose;          // That scale, in the low bits.

    explicit Block(const Lanes& rows) {
      constexpr int kStart = Scale == Loose::first ? kType.bytes % 4 : 0;
      int word = 0;
      if constexpr (Scale != Loose::none) {
        Words edge[4];
        load_columns<4>(rows, Scale == Loose::first ? 0 : kType.bytes - 16, edge);
        loose = Scale == Loose::first ? edge[0] : edge[3] >> 16;
        if constexpr (kStart == 2 && kWords % 4 == 1) words[word++] = edge[0] >> 16 | edge[1] << 16;  // Saves a load.
      }
      UNROLL for (; word + 8 <= kWords; word += 8) load_columns<8>(rows, kStart + 4 * word, words + word);
      UNROLL for (; word < kWords; word += 4) {
        const int from = std::min(word, kWords - 4);
        load_columns<4>(rows, kStart + 4 * from, words + from);
      }
    }

    // `count` bits, from bit `first` of byte `byte` of the words.
    Words bits(int byte, int first, int count) const {
      const int bit = 8 * byte + first;
      return words[bit >> 5] >> (bit & 31) & ((1 << count) - 1);
    }

    // Quad j of 32 nibbles in the four words from `word`: the low nibbles, and then the high ones.
    Words nibbles(int word, int j) const { return byte_fields(words[word + j % 4], j / 4 * 4, 4); }
  };
};

struct Q4_0 : Decoder<find_block_type("Q4_0"), Codes::narrow, 1, Loose::first> {
  static void slice(const Block& block, int, const Codebook&, Out& out) {
    UNROLL for (int j = 0; j < kQuads; ++j) out.quads[j] = add_to_bytes(block.nibbles(0, j), kNarrowBias - 8);
    out.scales[0] = from_f16(block.loose);
  }
};

struct Q4_1 : Decoder<find_block_type("Q4_1"), Codes::with_offset, 1, Loose::none> {
  static void slice(const Block& block, int, const Codebook&, Out& out) {
    UNROLL for (int j = 0; j < kQuads; ++j) out.quads[j] = block.nibbles(1, j);
    out.scales[0] = from_f16(block.words[0]);
    out.offsets[0] = from_f16(block.words[0] >> 16);
  }
};

struct Q5_0 : Decoder<find_block_type("Q5_0"), Codes::narrow, 1, Loose::first> {
  static void slice(const Block& block, int, const Codebook&, Out& out) {
    UNROLL for (int j = 0; j < kQuads; ++j) {
      out.quads[j] = add_where_set(block.nibbles(1, j) | Byte(kNarrowBias - 16) * kEachByte, j, block.words[0], 16);
    }
    out.scales[0] = from_f16(block.loose);
  }
};

struct Q5_1 : Decoder<find_block_type("Q5_1"), Codes::with_offset, 1, Loose::none> {
  static void slice(const Block& block, int, const Codebook&, Out& out) {
    UNROLL for (int j = 0; j < kQuads; ++j) out.quads[j] = add_where_set(block.nibbles(2, j), j, block.words[1], 16);
    out.scales[0] = from_f16(block.words[0]);
    out.offsets[0] = from_f16(block.words[0] >> 16);
  }
};

struct Q8_0 : Decoder<find_block_type("Q8_0"), Codes::wide, 1, Loose::first> {
  static void slice(const Block& block, int, const Codebook&, Out& out) {
    UNROLL for (int j = 0; j < kQuads; ++j) out.quads[j] = add_to_bytes(block.words[j], kWideBias);
    out.scales[0] = from_f16(block.loose);
  }
};

struct Q2_K : Decoder<find_block_type("Q2_K"), Codes::with_offset, 2, Loose::none> {
  static void slice(const Block& block, int i, const Codebook&, Out& out) {
    UNROLL for (int j = 0; j < kQuads; ++j) out.quads[j] = byte_fields(block.words[4 + i / 4 * 8 + j], i % 4 * 2, 2);
    UNROLL for (int span = 0; span < 2; ++span) {
      out.scales[span] = from_f16(block.words[20]) * to_float(block.bits(2 * i + span, 0, 4));
      out.offsets[span] = -from_f16(block.words[20] >> 16) * to_float(block.bits(2 * i + span, 4, 4));
    }
  }
};

struct Q3_K : Decoder<find_block_type("Q3_K"), Codes::narrow, 2, Loose::last> {
  static void slice(const Block& block, int i, const Codebook&, Out& out) {
    UNROLL for (int j = 0; j < kQuads; ++j) {
      const Words low = byte_fields(block.words[8 + i / 4 * 8 + j], i % 4 * 2, 2);
      out.quads[j] = add_to_bytes(low | byte_fields(block.words[j], i, 1, 2), kNarrowBias - 4);
    }
    UNROLL for (int span = 0; span < 2; ++span) {
      const int s = 2 * i + span;
      const Words scale = block.bits(96 + s % 8, s / 8 * 4, 4) | block.bits(104 + s % 4, s / 4 * 2, 2) << 4;
      out.scales[span] = from_f16(block.loose) * to_float(scale - 32);
    }
  }
};

// Q4_K and Q5_K begin with two float16 factors, and 12 bytes that hold eight scales and eight offsets of 6 bits.
template <class Block, class Out>
inline void read_six_bit_scales(const Block& block, int i, Out& out) {
  const Words* words = block.words;
  const Words scales = i < 4 ? words[1] : byte_fields(words[3], 0, 4) | byte_fields(words[1], 6, 2, 4);
  const Words offsets = i < 4 ? words[2] : byte_fields(words[3], 4, 4) | byte_fields(words[2], 6, 2, 4);
  out.scales[0] = from_f16(words[0]) * to_float(scales >> i % 4 * 8 & 63);
  out.offsets[0] = -from_f16(words[0] >> 16) * to_float(offsets >> i % 4 * 8 & 63);
}

struct Q4_K : Decoder<find_block_type("Q4_K"), Codes::with_offset, 1, Loose::none> {
  static void slice(const Block& block, int i, const Codebook&, Out& out) {
    UNROLL for (int j = 0; j < kQuads; ++j) out.quads[j] = byte_fields(block.words[4 + i / 2 * 8 + j], i % 2 * 4, 4);
    read_six_bit_scales(block, i, out);
  }
};

struct Q5_K : Decoder<find_block_type("Q5_K"), Codes::with_offset, 1, Loose::none> {
  static void slice(const Block& block, int i, const Codebook&, Out& out) {
    UNROLL for (int j = 0; j < kQuads; ++j) {
      const Words low = byte_fields(block.words[12 + i / 2 * 8 + j], i % 2 * 4, 4);
      out.quads[j] = low | byte_fields(block.words[4 + j], i, 1, 4);
    }
    read_six_bit_scales(block, i, out);
  }
};

struct Q6_K : Decoder<find_block_type("Q6_K"), Codes::narrow, 2, Loose::last> {
  static void slice(const Block& block, int i, const Codebook&, Out& out) {
    UNROLL for (int j = 0; j < kQuads; ++j) {
      const Words low = byte_fields(block.words[i / 4 * 16 + i % 2 * 8 + j], i % 4 / 2 * 4, 4);
      const Words high = byte_fields(block.words[32 + i / 4 * 8 + j], i % 4 * 2, 2, 4);
      out.quads[j] = add_to_bytes(low | high, kNarrowBias - 32);
    }
    UNROLL for (int span = 0; span < 2; ++span) {
      const Ints scale = Ints(block.words[48 + i / 2] << (24 - i % 2 * 16 - span * 8)) >> 24;
      out.scales[span] = from_f16(block.loose) * to_float(Words(scale));
    }
  }
};

// The IQ1, IQ2 and IQ3 types look up four or eight weights at a time in a grid. An entry has three bits, a *level*, for
// each of four weights, or two bits for each of eight. A level and a sign bit then choose one of the codebook's values.

// The four nibbles of one entry of a pair, in the low halves of four bytes.
inline Words entry_nibbles(Words pair, int which) {
  const Words entry = which == 0 ? pair & 0xFFFF : pair >> 16;
  return entry | entry << 12;
}

// Looks up the four entries whose indices have the bytes of `low` as their low bits. `high` has HighBits more for each,
// Step bits apart.
template <int Entries, int HighBits = 0, int Step = HighBits>
inline void look_up_four(const Codebook& book, Words low, Words high, Words* entries) {
  UNROLL for (int odd = 0; odd < 2; ++odd) {
    Words indices = low >> 8 * odd & 0x00FF00FF;
    if constexpr (HighBits > 0) {
      constexpr uint32_t kMask = (1 << HighBits) - 1;
      indices |= (high << (8 - odd * Step) & kMask << 8) | (high << (24 - (odd + 2) * Step) & kMask << 24);
    }
    const Words pair = look_up_pairs<Entries>(book.grid, indices);
    entries[odd] = entry_nibbles(pair, 0);
    entries[odd + 2] = entry_nibbles(pair, 1);
  }
}

// A slice from four entries of eight weights or eight of four. `signs` has a bit for each weight.
template <int Count>
inline void signed_quads(const Codebook& book, const Words (&entries)[Count], Words signs, Words* quads) {
  UNROLL for (int j = 0; j < kQuads; ++j) {
    const Words levels = Count == 4 ? byte_fields(entries[j / 2], j % 2 * 2, 2) : byte_fields(entries[j % Count], 0, 3);
    quads[j] = look_up_bytes(book.values, add_where_set(levels, j, signs, 8));
  }
}

// Each byte has seven signs. Its eighth makes the number of negative weights even.
inline Words with_parity(Words signs) {
  Words parity = signs ^ signs << 4;
  parity ^= parity << 2;
  parity ^= parity << 1;
  return signs | (parity & 0x80808080);
}

// From four fields of seven bits, end to end.
inline Words packed_signs(Words fields) {
  return with_parity((fields & 0x7F) | (fields << 1 & 0x7F00) | (fields << 2 & 0x7F0000) | (fields << 3 & 0x7F000000));
}

// The scale `factor` * (2 * `steps` + 1).
inline Floats odd_multiple(Floats factor, Words steps) { return factor * to_float(steps + steps + 1); }

struct IQ1_S : Decoder<find_block_type("IQ1_S"), Codes::narrow, 1, Loose::first> {
  static void slice(const Block& block, int i, const Codebook& book, Out& out) {
    const Words high = block.bits(32 + 2 * i, 0, 16);
    Words entries[4];
    look_up_four<2048, 3>(book, block.words[i], high, entries);
    const Words sign = Words(Ints(high << 16) >> 31) & 8 * kEachByte;
    UNROLL for (int j = 0; j < kQuads; ++j) {
      out.quads[j] = look_up_bytes(book.values, byte_fields(entries[j / 2], j % 2 * 2, 2) | sign);
    }
    out.scales[0] = odd_multiple(from_f16(block.loose) * 0.125f, high >> 12 & 7);
  }
};

struct IQ1_M : Decoder<find_block_type("IQ1_M"), Codes::narrow, 2, Loose::none> {
  static void slice(const Block& block, int i, const Codebook& book, Out& out) {
    const Words high = block.bits(32 + 2 * i, 0, 16);
    Words entries[4];
    look_up_four<2048, 3, 4>(book, block.words[i], high, entries);
    UNROLL for (int j = 0; j < kQuads; ++j) {
      const Words sign = Words(Ints(high << (28 - j / 2 * 4)) >> 31) & 8 * kEachByte;
      out.quads[j] = look_up_bytes(book.values, byte_fields(entries[j / 2], j % 2 * 2, 2) | sign);
    }
    Words factor{};  // A float16, in the top nibbles of the four 16-bit fields that hold the spans' steps.
    UNROLL for (int field = 0; field < 4; ++field) factor |= block.bits(48 + 2 * field, 12, 4) << 4 * field;
    UNROLL for (int span = 0; span < 2; ++span) {
      out.scales[span] = odd_multiple(from_f16(factor) * 0.125f, block.bits(48 + i / 2 * 2, i % 2 * 6 + span * 3, 3));
    }
  }
};

struct IQ2_XXS : Decoder<find_block_type("IQ2_XXS"), Codes::narrow, 1, Loose::first> {
  static void slice(const Block& block, int i, const Codebook& book, Out& out) {
    Words entries[4];
    look_up_four<256>(book, block.words[2 * i], Words{}, entries);
    signed_quads(book, entries, packed_signs(block.words[2 * i + 1]), out.quads);
    out.scales[0] = odd_multiple(from_f16(block.loose) * 0.125f, block.words[2 * i + 1] >> 28);
  }
};

struct IQ2_XS : Decoder<find_block_type("IQ2_XS"), Codes::narrow, 2, Loose::first> {
  static void slice(const Block& block, int i, const Codebook& book, Out& out) {
    Words entries[4];
    Words signs{};
    UNROLL for (int span = 0; span < 2; ++span) {
      const Words fields = block.words[2 * i + span];  // Two of 16 bits: an index of 9, and 7 signs.
      const Words pair = look_up_pairs<512>(book.grid, fields & 0x01FF01FF);
      entries[2 * span] = entry_nibbles(pair, 0);
      entries[2 * span + 1] = entry_nibbles(pair, 1);
      signs |= ((fields >> 9 & 0x7F) | (fields >> 17 & 0x7F00)) << 16 * span;
      out.scales[span] = odd_multiple(from_f16(block.loose) * 0.125f, block.bits(64 + i, 4 * span, 4));
    }
    signed_quads(book, entries, with_parity(signs), out.quads);
  }
};

struct IQ2_S : Decoder<find_block_type("IQ2_S"), Codes::narrow, 2, Loose::first> {
  static void slice(const Block& block, int i, const Codebook& book, Out& out) {
    Words entries[4];
    look_up_four<1024, 2>(book, block.words[i], block.bits(64 + i, 0, 8), entries);
    signed_quads(book, entries, block.words[8 + i], out.quads);
    UNROLL for (int span = 0; span < 2; ++span) {
      out.scales[span] = odd_multiple(from_f16(block.loose) * 0.125f, block.bits(72 + i, 4 * span, 4));
    }
  }
};

struct IQ3_XXS : Decoder<find_block_type("IQ3_XXS"), Codes::narrow, 1, Loose::first> {
  static void slice(const Block& block, int i, const Codebook& book, Out& out) {
    Words entries[8];
    UNROLL for (int half = 0; half < 2; ++half) {
      look_up_four<256>(book, block.words[2 * i + half], Words{}, entries + 4 * half);
    }
    signed_quads(book, entries, packed_signs(block.words[16 + i]), out.quads);
    out.scales[0] = odd_multiple(from_f16(block.loose) * 0.25f, block.words[16 + i] >> 28);
  }
};

struct IQ3_S : Decoder<find_block_type("IQ3_S"), Codes::narrow, 1, Loose::first> {
  static void slice(const Block& block, int i, const Codebook& book, Out& out) {
    Words entries[8];
    UNROLL for (int half = 0; half < 2; ++half) {
      look_up_four<512, 1>(book, block.words[2 * i + half], block.bits(64 + i, 4 * half, 4), entries + 4 * half);
    }
    signed_quads(book, entries, block.words[18 + i], out.quads);
    out.scales[0] = odd_multiple(from_f16(block.loose), block.bits(104, 4 * i, 4));
  }
};

struct IQ4_NL : Decoder<find_block_type("IQ4_NL"), Codes::wide, 1, Loose::first> {
  static void slice(const Block& block, int, const Codebook& book, Out& out) {
    UNROLL for (int j = 0; j < kQuads; ++j) out.quads[j] = look_up_bytes(book.values, block.nibbles(0, j));
    out.scales[0] = from_f16(block.loose);
  }
};

struct IQ4_XS : Decoder<find_block_type("IQ4_XS"), Codes::wide, 1, Loose::none> {
  static void slice(const Block& block, int i, const Codebook& book, Out& out) {
    UNROLL for (int j = 0; j < kQuads; ++j) out.quads[j] = look_up_bytes(book.values, block.nibbles(2 + 4 * i, j));
    const Words scale = block.bits(4, 4 * i, 4) | block.bits(2, 2 * i, 2) << 4;
    out.scales[0] = from_f16(block.words[0]) * to_float(scale - 32);
  }
};

// Its codes are twice the E2M1 values, under half the scale.
struct MXFP4 : Decoder<find_block_type("MXFP4"), Codes::narrow, 1, Loose::first> {
  static void slice(const Block& block, int, const Codebook&, Out& out) {
    const Words values = add_to_bytes(twice_fp4_values(), kNarrowBias);
    UNROLL for (int j = 0; j < kQuads; ++j) out.quads[j] = look_up_bytes(values, block.nibbles(0, j));
    const Words exponent = block.loose & 0xFF;
    out.scales[0] = Floats(exponent < 2 ? (exponent + 1) << 21 : (exponent - 1) << 23);
  }
};

template <class... Decoders>
struct DecoderList {
  static_assert(sizeof...(Decoders) == std::size(kBlockTypes));

  template <class Visitor>
  static void visit(int type, const Visitor& visitor) {
    ((type == Decoders::kIndex ? visitor(Decoders{}) : void()), ...);
  }
};

using Decoders = DecoderList<Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ1_S, IQ1_M, IQ2_XXS, IQ2_XS,
                             IQ2_S, IQ3_XXS, IQ3_S, IQ4_NL, IQ4_XS, MXFP4>;

}  // namespace lockstep::LEVEL
