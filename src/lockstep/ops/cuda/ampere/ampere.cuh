// Instructions of compute capability 8.0 and above. The tests' emulator has a file of the same name.
#pragma once

#include <ptx.cuh>

#define UNROLL _Pragma("unroll")

enum { FLOAT32, BFLOAT16, FLOAT16 };

// The same value, which the compiler then keeps in a register instead of making it anew for each use. Blocks have one
// dimension, but it does not know that.
DEVICE u32 in_register(u32 value) { return value + threadIdx.y; }

// From global memory that no running kernel writes.
DEVICE u32 load_constant(const u32* address) { return __ldg(address); }

// 16 bytes to a shared address, in the background.
// A thread closes its copies into groups, and waits until at most PENDING are unfinished.
DEVICE void copy_chunk(u32 to, const void* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
}
DEVICE void close_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int PENDING>
DEVICE void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// Byte i is the one of the eight in `low` and `high` that nibble i of `places` names. Those nibbles are below 8.
DEVICE u32 pick_bytes(u32 low, u32 high, u32 places) {
  u32 picked;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(picked) : "r"(low), "r"(high), "r"(places));
  return picked;
}

// The 32 bits that start at bit `shift` of `low`, and go on in `high`.
DEVICE u32 join_words(u32 low, u32 high, u32 shift) { return __funnelshift_r(low, high, shift); }

DEVICE float from_float16(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

DEVICE u16 to_float16(float value) {
  u16 bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

// A warp's product of signed bytes: 16 x 8 results, each `start` plus 32 products, or 16. Lane 4 g + t gives words of
// the left operand's rows g and g + 8, and the matching words of the right one's column g. In d[2 h + i] it gets the
// result [8 h + g][2 t + i].
DEVICE void mma_int8(int (&d)[4], uint2 upper, uint2 lower, uint2 right, int start) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%10, %10, %10, %10};"
      : "=r"(d[0]), "=r"(d[1]), "=r"(d[2]), "=r"(d[3])
      : "r"(upper.x), "r"(lower.x), "r"(upper.y), "r"(lower.y), "r"(right.x), "r"(right.y), "r"(start));
}

DEVICE void mma_int8(int (&d)[4], u32 upper, u32 lower, u32 right, int start) {
  asm("mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%7, %7, %7, %7};"
      : "=r"(d[0]), "=r"(d[1]), "=r"(d[2]), "=r"(d[3])
      : "r"(upper), "r"(lower), "r"(right), "r"(start));
}

// The same with 16 bfloat16s, whose products are added to `d`.
DEVICE void mma_bf16(float (&d)[4], uint2 upper, uint2 lower, uint2 right) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(upper.x), "r"(lower.x), "r"(upper.y), "r"(lower.y), "r"(right.x), "r"(right.y));
}

// Each lane names 16 bytes of shared memory. In its word j, lane 4 g + t gets word t of those of lane 8 j + g.
DEVICE uint4 load_matrices(const void* own_chunk) {
  uint4 words;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "r"(shared_address(own_chunk)));
  return words;
}

// Two products of bfloat16s. Before Hopper, only the fused instruction exists.
DEVICE u32 scale_bfloat16s(u32 a, u32 b) {
  u32 pair;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(0x80008000));
  return pair;
}

// A bit for each lane of the warp.
DEVICE u32 lanes_where(bool condition) { return __ballot_sync(~0u, condition); }
DEVICE int count_bits(u32 word) { return __popc(word); }
