// The kernels' ampere.cuh, on a CPU.
#pragma once

#include <ptx.cuh>

#define UNROLL _Pragma("unroll")

enum { FLOAT32, BFLOAT16, FLOAT16 };

namespace emulator {

// Each thread's copies. One poisons its target at once, and lands only when its thread waits for it.
static struct {
  struct {
    void* to;
    const void* from;
    int group;
  } queue[256];
  int count, num_closed;
} chunks[MAX_THREADS];

struct Operands {
  uint2 left[2], right;
};

inline int add_products(u32 a, u32 b) {
  int sum = 0;
  for (int i = 0; i < 32; i += 8) sum += static_cast<signed char>(a >> i) * static_cast<signed char>(b >> i);
  return sum;
}

}  // namespace emulator

inline u32 in_register(u32 value) { return value; }
inline u32 load_constant(const u32* address) { return *address; }

inline void copy_chunk(u32 address, const void* from) {
  using namespace emulator;
  void* to = shared + address;
  auto& own = chunks[self];
  require(own.count < 256, "too many copies in flight");
  require((u64(to) | u64(from)) % 16 == 0, "a copy is misaligned");
  require(address + 16 <= u32(shared_bytes), "a copy overruns shared memory");
  memset(to, 0xFF, 16);
  own.queue[own.count++] = {to, from, own.num_closed};
}

inline void close_copies() { emulator::chunks[emulator::self].num_closed++; }

template <int PENDING>
void await_copies() {
  auto& own = emulator::chunks[emulator::self];
  int done = 0;
  for (; done < own.count && own.queue[done].group < own.num_closed - PENDING; done++)
    memcpy(own.queue[done].to, own.queue[done].from, 16);
  memmove(own.queue, own.queue + done, (own.count -= done) * sizeof own.queue[0]);
}

inline u32 pick_bytes(u32 low, u32 high, u32 places) {
  emulator::require(!(places & 0x8888), "a byte's place is above 7");
  return __byte_perm(low, high, places);
}

inline u32 join_words(u32 low, u32 high, u32 shift) { return (u64{high} << 32 | low) >> shift; }
inline float from_float16(u16 bits) { return __builtin_bit_cast(_Float16, bits); }
inline u16 to_float16(float value) { return __builtin_bit_cast(u16, static_cast<_Float16>(value)); }

inline void mma_int8(int (&d)[4], uint2 upper, uint2 lower, uint2 right, int start) {
  const emulator::Operands* lanes = emulator::exchange(emulator::Operands{{upper, lower}, right});
  for (int i = 0; i < 4; i++) {
    d[i] = start;
    for (int t = 0; t < 4; t++) {
      const uint2 a = lanes[threadIdx.x % 32 / 4 * 4 + t].left[i / 2];
      const uint2 b = lanes[(threadIdx.x % 4 * 2 + i % 2) * 4 + t].right;
      d[i] += emulator::add_products(a.x, b.x) + emulator::add_products(a.y, b.y);
    }
  }
}

inline void mma_int8(int (&d)[4], u32 upper, u32 lower, u32 right, int start) {
  mma_int8(d, uint2{upper, 0}, uint2{lower, 0}, uint2{right, 0}, start);
}

inline void mma_bf16(float (&d)[4], uint2 upper, uint2 lower, uint2 right) {
  using emulator::from_bfloat16;
  const emulator::Operands* lanes = emulator::exchange(emulator::Operands{{upper, lower}, right});
  const auto product = [](u32 a, u32 b) {
    return double{from_bfloat16(a)} * from_bfloat16(b) + double{from_bfloat16(a >> 16)} * from_bfloat16(b >> 16);
  };
  for (int i = 0; i < 4; i++) {
    double sum = d[i];
    for (int t = 0; t < 4; t++) {
      const uint2 a = lanes[threadIdx.x % 32 / 4 * 4 + t].left[i / 2];
      const uint2 b = lanes[(threadIdx.x % 4 * 2 + i % 2) * 4 + t].right;
      sum += product(a.x, b.x) + product(a.y, b.y);
    }
    d[i] = sum;
  }
}

inline uint4 load_matrices(const void* own_chunk) {
  emulator::require(u64(own_chunk) % 16 == 0, "a matrix's row is misaligned");
  const u32* const* chunks = emulator::exchange(static_cast<const u32*>(own_chunk)) + threadIdx.x % 32 / 4;
  const int t = threadIdx.x % 4;
  return {chunks[0][t], chunks[8][t], chunks[16][t], chunks[24][t]};
}

inline u32 scale_bfloat16s(u32 a, u32 b) { return multiply_bfloat16s(a, b); }

inline u32 lanes_where(bool condition) {
  const bool* lanes = emulator::exchange(condition);
  u32 bits = 0;
  for (int lane = 0; lane < 32; lane++) bits |= u32{lanes[lane]} << lane;
  return bits;
}

inline int count_bits(u32 word) { return __builtin_popcount(word); }
