// Every instruction that C++ cannot spell. The tests' emulator has a file of the same name that does them on a CPU.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

#define DEVICE __device__ __forceinline__
#define KERNEL(threads, residents) \
  extern "C" __global__ __launch_bounds__(threads, residents) void kernel(const __grid_constant__ Args args)
// Each `size` blocks in a row run together, and can reach one another's shared memory.
#define RESIDENT_CLUSTER_KERNEL(threads, size, residents) \
  extern "C" __global__ __cluster_dims__(size)            \
      __launch_bounds__(threads, residents) void kernel(const __grid_constant__ Args args)
#define CLUSTER_KERNEL(threads, size) RESIDENT_CLUSTER_KERNEL(threads, size, 1)

// The block's shared memory, aligned to 1024 bytes.
template <class T>
DEVICE T& shared_memory() {
  extern __shared__ __align__(1024) u8 bytes[];
  return *reinterpret_cast<T*>(bytes);
}

DEVICE u32 shared_address(const void* pointer) { return static_cast<u32>(__cvta_generic_to_shared(pointer)); }

// A kernel may start before the one before it has ended, and may touch only what that leaves alone until it has waited.
DEVICE void await_inputs() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
DEVICE void start_next_kernel() { asm volatile("griddepcontrol.launch_dependents;"); }

template <int COUNT>
DEVICE void release_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}
template <int COUNT>
DEVICE void claim_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

// Barriers 1 to 15, among whole warps.
DEVICE void sync_threads(int name, int count) { asm volatile("bar.sync %0, %1;" ::"r"(name), "r"(count) : "memory"); }

DEVICE void sync_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

// The same in two halves, which order no memory accesses but the `init` of a `Barrier`.
DEVICE void arrive_in_cluster() {
  asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed;" ::: "memory");
}
DEVICE void await_cluster() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

DEVICE u32 cycles() { return clock(); }

// A phase ends when `count` threads have arrived and all the bytes that they announced have landed.
struct Barrier {
  u64 state;

  DEVICE void init(int count) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(count) : "memory");
  }
  DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }
  // At the same place in another block of the cluster, or in this one.
  template <int CLUSTER_SIZE>
  DEVICE void arrive_in(u32 block) {
    if constexpr (CLUSTER_SIZE == 1) return arrive();
    asm volatile(
        "{ .reg .b32 at; mapa.shared::cluster.u32 at, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [at]; }" ::"r"(
            shared_address(this)),
        "r"(block)
        : "memory");
  }
  DEVICE void arrive_expecting(u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                 : "memory");
  }
  // This thread arrives once all its `copy_async`s so far have landed.
  DEVICE void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(this)) : "memory");
  }
  // Until the current phase's number no longer has this parity. A new barrier is in phase 0.
  DEVICE void wait(u32 parity) {
    asm volatile("{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra again; }" ::"r"(
                     shared_address(this)),
                 "r"(parity)
                 : "memory");
  }
  // The same for cards before Hopper, whose threads cannot sleep at a barrier.
  DEVICE void poll(u32 parity) {
    asm volatile("{ .reg .pred p; again: mbarrier.test_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra again; }" ::"r"(
                     shared_address(this)),
                 "r"(parity)
                 : "memory");
  }
};

// Stores 4 or 16 bytes at the same place in a block of the cluster. They count as landed at that block's barrier.
DEVICE u32 address_in(u32 block, const void* own) {
  u32 address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(own)), "r"(block));
  return address;
}

DEVICE void send_to(u32 block, void* to, u32 word, Barrier& landed) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(address_in(block, to)),
      "r"(word), "r"(address_in(block, &landed))
      : "memory");
}

DEVICE void send_to(u32 block, void* to, float4 values, Barrier& landed) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];" ::"r"(
                   address_in(block, to)),
               "f"(values.x), "f"(values.y), "f"(values.z), "f"(values.w), "r"(address_in(block, &landed))
               : "memory");
}

// Makes this thread's plain writes to shared memory visible to the tensor cores and the copy engine.
DEVICE void fence_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// What is read `once` is the first to leave L2.
DEVICE u64 cache_policy(bool once) { return once ? 0x12F0000000000000 : 0x1000000000000000; }

// By the copy engine, in multiples of 16 bytes.
DEVICE void copy_bulk(void* to, const void* from, u32 bytes, Barrier& landed, bool once = false) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;" ::
          "r"(shared_address(to)),
      "l"(from), "r"(bytes), "r"(shared_address(&landed)), "l"(cache_policy(once))
      : "memory");
}

// The same, to this place and this barrier in every block of the cluster.
template <int CLUSTER_SIZE>
DEVICE void copy_to_cluster(void* to, const void* from, u32 bytes, Barrier& landed) {
  if constexpr (CLUSTER_SIZE == 1) return copy_bulk(to, from, bytes, landed);
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1], %2, [%3], "
      "%4;" ::"r"(shared_address(to)),
      "l"(from), "r"(bytes), "r"(shared_address(&landed)), "h"(u16((1 << CLUSTER_SIZE) - 1))
      : "memory");
}

// From this block's shared memory, which must outlive the copy, to `to` and `landed` in a block of the cluster.
DEVICE void copy_to_block(u32 block, void* to, const void* from, u32 bytes, Barrier& landed) {
  asm volatile("cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                   address_in(block, to)),
               "r"(shared_address(from)), "r"(bytes), "r"(address_in(block, &landed))
               : "memory");
}

// Describes [groups, rows, bytes] to the copy engine, which moves a *box* of some rows by 128 bytes at a time. In
// shared memory a box is swizzled. Beyond the tensor it reads zeros and writes nothing.
struct alignas(64) TensorMap {
  u8 opaque[128];
};

DEVICE void load_box(void* to, const TensorMap& map, int byte, int row, int group, Barrier& landed) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4}], [%5];" ::
          "r"(shared_address(to)),
      "l"(&map), "r"(byte), "r"(row), "r"(group), "r"(shared_address(&landed))
      : "memory");
}

DEVICE void store_box(const TensorMap& map, int byte, int row, int group, const void* from) {
  asm volatile(
      "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4]; cp.async.bulk.commit_group;" ::
          "l"(&map),
      "r"(byte), "r"(row), "r"(group), "r"(shared_address(from))
      : "memory");
}

// Until at most PENDING of this thread's `store_box`es still need their shared memory.
template <int PENDING>
DEVICE void await_boxes_read() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}

DEVICE void prefetch_bulk(const void* from, u32 bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
}

DEVICE void prefetch_line(const void* from) { asm volatile("prefetch.global.L2 [%0];" ::"l"(from)); }

// The 128 bytes here will not be read again, so L2 need not write them back. Their values are lost.
DEVICE void discard_line(void* line) { asm volatile("discard.global.L2 [%0], 128;" ::"l"(line) : "memory"); }

// 4 or 16 bytes, or as many zeros if not `present`.
template <int BYTES>
DEVICE void copy_async(void* to, const void* from, bool present = true) {
  const u32 size = present ? BYTES : 0;
  if constexpr (BYTES == 16)
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from), "r"(size)
                 : "memory");
  else
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(shared_address(to)), "l"(from), "r"(size)
                 : "memory");
}

// `count` copies of 16 bytes, with a cache policy. The whole warp calls it: ptxas makes an illegal instruction of such
// a copy if it can keep part of the shared address in a uniform register, and the shuffle hides that part.
DEVICE void copy_async_each(int count, void* to, int to_step, const void* from, int from_step, bool present,
                            bool once) {
  const u32 address = __shfl_sync(~0u, shared_address(to), threadIdx.x % 32);
#pragma unroll
  for (int i = 0; i < count; i++) {
    asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(address + i * to_step),
                 "l"(static_cast<const u8*>(from) + i * from_step), "r"(present ? 16 : 0), "l"(cache_policy(once))
                 : "memory");
  }
}

// 2, 4 or 8 bytes to global memory. The compiler would branch around a plain store and all that leads up to it.
template <int BYTES>
DEVICE void store_if(bool wanted, void* to, u32 first, u32 second = 0) {
#define STORE(instruction, ...) \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p " instruction "; }" ::"r"(int{wanted}), "l"(to), __VA_ARGS__)
  if constexpr (BYTES == 2) STORE("st.global.b16 [%1], %2", "h"(u16(first)));
  if constexpr (BYTES == 4) STORE("st.global.b32 [%1], %2", "r"(first));
  if constexpr (BYTES == 8) STORE("st.global.v2.b32 [%1], {%2, %3}", "r"(first), "r"(second));
#undef STORE
}

// Two bfloat16s in a word, `low` first. Conversions round to nearest even.
DEVICE u32 to_bfloat16s(float low, float high) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

DEVICE u32 multiply_bfloat16s(u32 a, u32 b) {
  u32 pair;
  asm("mul.bf16x2 %0, %1, %2;" : "=r"(pair) : "r"(a), "r"(b));
  return pair;
}

// A word's lower or upper half, in both. A product of bfloat16s takes such an operand at no cost.
DEVICE u32 half_twice(u32 word, int half) {
  u16 halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(word));
  asm("mov.b32 %0, {%1, %1};" : "=r"(word) : "h"(halves[half]));
  return word;
}

// a b + c, rounded once.
DEVICE u32 multiply_add_bfloat16s(u32 a, u32 b, u32 c) {
  u32 pair;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(c));
  return pair;
}

// Two e4m3 codes in the lower half of a word, `low` first. Large values become 448.
DEVICE u32 to_e4m3s(float low, float high) {
  u16 pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
}

// The bits of `chosen` where `mask` has ones. The compiler would take two instructions for this.
DEVICE u32 select_bits(u32 mask, u32 chosen, u32 others) {
  asm("lop3.b32 %0, %0, %1, %2, 0xE4;" : "+r"(chosen) : "r"(others), "r"(mask));
  return chosen;
}

// The two bytes of a word's lower or upper half, each extended by its sign to 16 bits.
template <int HALF>
DEVICE u32 extend_bytes(u32 word) {
  asm("prmt.b32 %0, %0, 0, %1;" : "+r"(word) : "n"(HALF ? 0xB3A2 : 0x9180));
  return word;
}

// Two float16s in a word, as above.
DEVICE u32 to_float16s(float low, float high) {
  u32 pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

DEVICE u32 multiply_float16s(u32 a, u32 b) {
  u32 pair;
  asm("mul.f16x2 %0, %1, %2;" : "=r"(pair) : "r"(a), "r"(b));
  return pair;
}

// A word's four e4m3 codes, exactly.
DEVICE uint2 e4m3s_to_float16s(u32 word) {
  uint2 pairs;
  asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high; }"
      : "=r"(pairs.x), "=r"(pairs.y)
      : "r"(word));
  return pairs;
}

// Of an angle between -pi and pi, to within 2^-21.
DEVICE float2 cosine_and_sine(float angle) { return {__cosf(angle), __sinf(angle)}; }

// Good to 22 bits, and exact at 0.
DEVICE float power_of_two(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Of a normal number. The last bit may be off.
DEVICE float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// These keep a NaN.
DEVICE float minimum(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

DEVICE float maximum(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// d += a b in one warp, for 16 x 8 results and 16 inputs. `d` and `a` are laid out as for warp 0 of `mma_bf16`. Lane
// 4 g + t holds the inputs 2 t and the next of column g in `b0`, and those 8 further on in `b1`.
DEVICE void warp_mma_bf16(float (&d)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

DEVICE void warp_mma_f16(float (&d)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// Each lane of a warp names 16 bytes of shared memory. In word m, lane 4 g + t gets word t of lane 8 m + g.
DEVICE void load_fragments(u32 (&words)[4], const void* own) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(shared_address(own))
               : "memory");
}

// The same, turned: in word m, lane 4 g + t gets the g-th 16 bits of lanes 8 m + 2 t and the next.
DEVICE void load_turned_fragments(u32 (&words)[4], const void* own) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(shared_address(own))
               : "memory");
}

// A warpgroup's products run in the background: fence, start some, commit them, and wait until at most PENDING commits
// are unfinished. `pin` keeps the compiler from moving its own uses of registers across those.
DEVICE void mma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void mma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING>
DEVICE void mma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}
DEVICE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
DEVICE void pin(u32& value) { asm volatile("" : "+r"(value)::"memory"); }

// d = a b + (accumulate ? d : 0), for 64 x N results and 32 bytes of inputs. `b` is a descriptor, and `a` a descriptor
// or four registers. A TURNED operand has its inputs, not its rows, 128 bytes apart. compiler.py writes these for each
// N:
//
//   template <int A_TURNED = 0, int B_TURNED = 0> void mma_bf16(float (&d)[N / 2], u64 a, u64 b, bool accumulate);
//   template <int B_TURNED = 0> void mma_bf16(float (&d)[N / 2], const u32 (&a)[4], u64 b, bool accumulate);
//   void mma_fp8(float (&d)[N / 2], u64 a, u64 b, bool accumulate);
//
// In warp w, lane 4 g + t holds d[4 j + 2 h + i] = result [16 w + 8 h + g][8 j + 2 t + i], and in a[2 c + h] the inputs
// 8 c + 2 t and the next of that row.
#include <mma.cuh>
