// Checks the NEON level without Python: close to the portable level, and a row's bits the same in any batch.
//
// The cases reach every primitive of simd/neon.h. The rest of the kernels is shared with the levels that pytest runs.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <functional>
#include <numeric>
#include <random>

#include "levels.h"

using namespace lockstep;

namespace {

constexpr Index kRows = 37;
constexpr double kTolerance = 2e-5;

std::mt19937 engine;
int num_failed = 0;

std::vector<float> normal(Index count) {
  std::vector<float> values(count);
  for (float& value : values) value = std::normal_distribution<float>()(engine);
  return values;
}

// Random bytes that mean finite values of moderate size in `format`.
std::vector<Byte> codes(Format format, Index num_bytes) {
  std::vector<Byte> bytes(num_bytes);
  const Index size = format == Format::f32 ? 4 : format == Format::bf16 || format == Format::f16 ? 2 : 1;
  for (Index i = 0; i < num_bytes; ++i) {
    bytes[i] = Byte(engine());
    if (size > 1 && i % size == size - 1) bytes[i] = (bytes[i] & 0x83) | (format == Format::f16 ? 0x30 : 0x3C);
  }
  return bytes;
}

// Runs an op on rows [first, first + count), into `out`.
using Case = std::function<void(Dispatch*, Pool&, Index first, Index count, float* out)>;

void check(const std::string& name, Index width, const Case& run, double tolerance = kTolerance) {
  Pool one(1), three(3);
  std::vector<float> expected(kRows * width, NAN), whole = expected;
  run(portable::dispatch, one, 0, kRows, expected.data());
  run(neon::dispatch, three, 0, kRows, whole.data());
  double error = 0, size = 0;
  for (Index i = 0; i < kRows * width; ++i) {
    error += std::pow(double(whole[i]) - expected[i], 2);
    size += std::pow(double(expected[i]), 2);
  }
  bool same_bits = true;
  for (Index count : {1, 2, 3, 4, 5, 6, 16}) {
    std::vector<float> part(count * width, NAN);
    run(neon::dispatch, one, count, count, part.data());
    same_bits &= std::memcmp(part.data(), &whole[count * width], part.size() * sizeof(float)) == 0;
  }
  error = std::sqrt(error / size);
  const bool passed = error <= tolerance && same_bits;
  std::printf("%-4s %-16s error %.1e, %s bits\n", passed ? "ok" : "FAIL", name.c_str(), error,
              same_bits ? "same" : "other");
  num_failed += !passed;
}

void check_matrices(const std::string& name, Format format) {
  constexpr Index n = 45, k = 96, kBlock = 32, kColumns = 2 * round_up(n, kStrip);
  const Unit unit = unit_of(format);
  const Index row_bytes = k / unit.depth * unit.bytes, scale_bytes = k / kBlock * unit.scale_bytes;
  std::vector<Byte> rows = codes(format, 2 * n * row_bytes), packed(kColumns * row_bytes);
  std::vector<Byte> scales = codes(unit.scale_bytes == 2 ? Format::bf16 : Format::f32, kColumns * scale_bytes);
  for (Byte& scale : scales) scale = format == Format::mxfp4 ? 122 + scale % 4 : scale;
  std::vector<float> x = normal(kRows * k);
  const auto matrix = [&](Dispatch* dispatch, Pool& pool) {
    dispatch(Pack{{rows.data(), {2, n, row_bytes}, {n * row_bytes, row_bytes, 1}}, unit.bytes, packed.data()}, pool);
    const Panels panels{packed.data(), kPanel * row_bytes,   kPanel * unit.bytes,
                        scales.data(), kPanel * scale_bytes, kBlock};
    return Matrix{2, n, k, format, panels, {}};
  };
  check("linear " + name, 2 * n, [&](Dispatch* dispatch, Pool& pool, Index first, Index count, float* out) {
    const View<float, 3> input{&x[first * k], {count, 2, k}, {k, 0, 1}};
    dispatch(Linear{input, matrix(dispatch, pool), {out, {count, 2, n}, {2 * n, n, 1}}, {}, 0.5f}, pool);
  });
  check("gated " + name, n, [&](Dispatch* dispatch, Pool& pool, Index first, Index count, float* out) {
    const View<float, 2> input{&x[first * k], {count, k}, {k, 1}};
    const Matrix both = matrix(dispatch, pool);
    dispatch(GatedLinear{input, {both.group(0), both.group(1), false}, {out, {count, n}, {n, 1}}, INFINITY}, pool);
  });
}

// Integer products must give the portable level's very bits.
void check_blocks(const BlockType& type) {
  constexpr Index n = 45, k = 512;
  const Index row_bytes = k / type.values * type.bytes;
  std::vector<Byte> rows = codes(Format::int8, 2 * n * row_bytes);
  for (Index i = 1; i < Index(rows.size()); i += 2) rows[i] &= 0x9F;  // Wherever a float16 scale lies, it is small.
  for (Index i = 0; type.name == "MXFP4" && i < Index(rows.size()); i += type.bytes) rows[i] = 120 + i % 4;
  std::vector<Byte> codebook = codes(Format::int8, kCodebookValueBytes + 2 * type.grid_entries);
  std::vector<float> x = normal(kRows * k);
  const Blocks blocks{find_block_type(type.name), rows.data(), row_bytes, codebook.data()};
  const Matrix both{.groups = 2, .n = n, .k = k, .panels = {}, .blocks = blocks, .rounds_inputs = true};
  const auto gated = [&](Dispatch* dispatch, Pool& pool, Index first, Index count, float* out) {
    const View<float, 2> input{&x[first * k], {count, k}, {k, 1}};
    dispatch(GatedLinear{input, {both.group(0), both.group(1), false}, {out, {count, n}, {n, 1}}, INFINITY}, pool);
  };
  check("gated " + std::string(type.name), n, gated, 0);
}

void check_attention(const std::string& name, Format format) {
  constexpr Index kHeads = 6, kWidth = 24, kEntry = 2 * kWidth, kCells = 160, kOut = kHeads * kWidth;
  const Index entry_bytes = kEntry * (format == Format::f32 ? 4 : 2);
  std::vector<Byte> data = codes(format, kCells * entry_bytes);
  std::vector<int32_t> table{3, 0, 4, 1, 2}, zeros(kRows), positions(kRows);
  std::iota(positions.begin(), positions.end(), 120);  // Across the end of a segment.
  Paged cache;
  cache.format = format;
  cache.table = {table.data(), {1, 5}, {5, 1}};
  cache.num_pages = 5;
  cache.page_entries = kCells / 5;
  cache.data.bytes = {data.data(), {5, cache.page_entries, kEntry}, {cache.page_entries * entry_bytes, entry_bytes, 1}};
  cache.width = kEntry;
  std::vector<float> q = normal(kRows * kOut);
  check("attention " + name, kOut, [&](Dispatch* dispatch, Pool& pool, Index first, Index count, float* out) {
    const auto heads = [&](float* p) { return View<float, 3>{p, {count, kHeads, kWidth}, {kOut, kWidth, 1}}; };
    const View<int32_t> none{zeros.data(), {count}, {1}};
    const Rows rows{none, {&positions[first], {count}, {1}}, none, none};
    dispatch(Attention{heads(&q[first * kOut]), heads(out), rows, 1.f, 2, cache, cache, {}, {}, {}}, pool);
  });
}

void check_sampling() {
  constexpr Index kVocabulary = 1003;
  std::vector<float> logits = normal(kRows * kVocabulary);
  std::vector<int32_t> zeros(kRows), positions(kRows);
  std::iota(positions.begin(), positions.end(), 0);
  int32_t zero = 0, top_k = 50, history[kRows + 1] = {};
  int64_t seed = 1;
  float one = 1, off = 0, top_p = 0.9f;
  const auto slot = []<class T>(T& value) { return View<T>{&value, {1}, {1}}; };
  const SlotTable table{{history, {1, kRows + 1}, {kRows + 1, 1}},
                        slot(zero),
                        slot(zero),
                        slot(seed),
                        slot(one),
                        slot(top_k),
                        slot(top_p),
                        slot(off),
                        slot(off),
                        slot(off),
                        slot(one),
                        slot(zero),
                        {},
                        {},
                        {}};
  check("sample and score", 1, [&](Dispatch* dispatch, Pool& pool, Index first, Index count, float* out) {
    std::vector<int32_t> drawn(count);
    std::vector<float> normalizers(count);
    const View<float, 2> input{&logits[first * kVocabulary], {count, kVocabulary}, {kVocabulary, 1}};
    const View<int32_t> none{zeros.data(), {count}, {1}}, tokens{drawn.data(), {count}, {1}};
    dispatch(Sample{input, table, {none, {&positions[first], {count}, {1}}, none, none}, tokens, {}}, pool);
    dispatch(Score{input, tokens, {out, {count}, {1}}, {normalizers.data(), {count}, {1}}}, pool);
  });
}

}  // namespace

int main() {
  const char* names[] = {"f32", "bf16", "f16", "fp8", "mxfp4", "int8"};
  for (int format = 0; format <= int(Format::int8); ++format) check_matrices(names[format], Format(format));
  for (int format = 0; format <= int(Format::f16); ++format) check_attention(names[format], Format(format));
  for (const BlockType& type : kBlockTypes) check_blocks(type);
  check_sampling();
  return num_failed > 0;
}
