// The kernels' ptx.cuh, and the CUDA built-ins that they use, on a CPU.
#pragma once

#include "threads.h"

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

#define DEVICE inline
#define CLUSTER_KERNEL(threads, size)                            \
  constexpr unsigned max_threads = threads, cluster_size = size; \
  static void kernel(const Args& args)
#define RESIDENT_CLUSTER_KERNEL(threads, size, residents) CLUSTER_KERNEL(threads, size)
#define KERNEL(threads, residents) CLUSTER_KERNEL(threads, 1)

namespace emulator {

inline int own_block() { return self / blockDim.x; }

template <class T>
T* in_block(int block, T* own) {
  return reinterpret_cast<T*>(reinterpret_cast<u8*>(own) + (block - own_block()) * MAX_SHARED_BYTES);
}

}  // namespace emulator

// CUDA's own

struct alignas(8) float2 {
  float x, y;
};
struct alignas(16) float4 {
  float x, y, z, w;
};
struct alignas(8) int2 {
  int x, y;
};
struct alignas(8) uint2 {
  u32 x, y;
};
struct alignas(16) uint4 {
  u32 x, y, z, w;
};

template <class T>
T min(T a, T b) {
  return b < a ? b : a;
}
template <class T>
T max(T a, T b) {
  return a < b ? b : a;
}
template <class T>
T __ldcg(const T* pointer) {
  return *pointer;
}
inline float __uint_as_float(u32 bits) { return __builtin_bit_cast(float, bits); }
inline u32 __float_as_uint(float value) { return __builtin_bit_cast(u32, value); }
inline float fmaf(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline float fmaxf(float a, float b) { return __builtin_fmaxf(a, b); }
inline float __log2f(float x) { return __builtin_log2f(x); }
inline float __expf(float x) { return __builtin_expf(x); }
inline float rsqrtf(float x) { return 1 / __builtin_sqrtf(x); }
inline float __fdividef(float a, float b) { return a / b; }
inline u32 atomicInc(u32* cell, u32 last) {
  const u32 old = *cell;
  return *cell = old >= last ? 0 : old + 1, old;
}
inline int atomicAdd(int* cell, int value) { return (*cell += value) - value; }

inline u32 atomicOr(u32* cell, u32 bits) {
  const u32 old = *cell;
  *cell = old | bits;
  return old;
}
inline int __popc(u32 bits) { return __builtin_popcount(bits); }
inline u32 __vmaxu2(u32 a, u32 b) { return max(a & 0xFFFF, b & 0xFFFF) | max(a >> 16, b >> 16) << 16; }

inline u32 __byte_perm(u32 a, u32 b, u32 selector) {
  u32 result = 0;
  for (int i = 0; i < 4; i++) result |= u32((u64{b} << 32 | a) >> 8 * (selector >> 4 * i & 7) & 255) << 8 * i;
  return result;
}

inline void __syncthreads() { emulator::named[emulator::own_block()][0].join(blockDim.x); }
inline void __syncwarp() { emulator::exchange(0); }
inline bool __any_sync(u32, bool value) { return memchr(emulator::exchange(value), true, 32); }
inline int __ffs(u32 bits) { return __builtin_ffs(bits); }
inline int __reduce_add_sync(u32, int value) {
  const int* lanes = emulator::exchange(value);
  int sum = 0;
  for (int lane = 0; lane < 32; lane++) sum += lanes[lane];
  return sum;
}
template <class T>
T __shfl_sync(u32, T value, int lane) {
  return emulator::exchange(value)[lane];
}
template <class T>
T __shfl_xor_sync(u32, T value, int mask) {
  return emulator::exchange(value)[threadIdx.x % 32 ^ mask];
}
template <class T>
T __shfl_up_sync(u32, T value, u32 by) {
  return emulator::exchange(value)[threadIdx.x % 32 < by ? threadIdx.x % 32 : threadIdx.x % 32 - by];
}

// ptx.cuh

template <class T>
T& shared_memory() {
  emulator::require(int{sizeof(T)} <= emulator::shared_bytes, "the launch gives too little shared memory");
  return *reinterpret_cast<T*>(emulator::shared);
}

inline u32 shared_address(const void* pointer) { return static_cast<const u8*>(pointer) - emulator::shared; }
inline void await_inputs() {}
inline void start_next_kernel() {}
template <int COUNT>
void release_registers() {}
template <int COUNT>
void claim_registers() {}
inline void sync_threads(int name, int count) { emulator::named[emulator::own_block()][name].join(count); }
#define sync_cluster() emulator::whole_cluster.join(CLUSTER* blockDim.x)
inline void fence_async() {}

namespace emulator {
static int cluster_rounds[MAX_THREADS];  // In which each thread last arrived.
inline void arrive_among(int count) {
  cluster_rounds[self] = whole_cluster.round;
  whole_cluster.arrive(count);
}
}  // namespace emulator
#define arrive_in_cluster() emulator::arrive_among(CLUSTER* blockDim.x)
inline void await_cluster() {
  using namespace emulator;
  wait_until([] { return whole_cluster.round != cluster_rounds[self]; });
}

inline u32 cycles() {
  static u32 now;
  return now += 1000;
}

struct Barrier {
  i64 count : 12, pending : 12, bytes : 24, phase : 16;

  void init(int arrivals) { count = pending = arrivals, bytes = phase = 0; }
  void arrive() { change(1, 0); }
  template <int CLUSTER_SIZE>
  void arrive_in(u32 block) {
    emulator::in_block(block, this)->arrive();
  }
  void arrive_expecting(u32 size) { change(1, size); }
  void arrive_after_copies();
  void wait(u32 parity) {
    emulator::wait_until([&] { return u32(phase & 1) != parity; });
  }
  void poll(u32 parity) { wait(parity); }
  void change(int arrivals, int size) {
    emulator::progressed = true;
    pending -= arrivals, bytes += size;
    if (pending < 0) emulator::fault = "too many arrivals at a barrier";
    if (!pending && !bytes) pending = count, phase++;
  }
};

namespace emulator {

// A copy poisons its target at once, and lands only when no thread can go on without it.
static struct Copies {
  struct Copy {
    void* to;
    const void* from;
    int size, arrivals, announced;
    Barrier* barrier;
  } queue[1 << 16];
  int count;

  void add(Copy copy, int alignment) {
    require(count < 1 << 16, "too many copies in flight");
    require((u64(copy.to) | u64(copy.from) | copy.size) % alignment == 0, "a copy is misaligned");
    require(
        !copy.size || (static_cast<u8*>(copy.to) - cluster_memory[0]) % MAX_SHARED_BYTES + copy.size <= shared_bytes,
        "a copy overruns shared memory");
    memset(copy.to, 0xFF, copy.size);
    queue[count++] = copy, progressed = true;
  }
  bool land_some() {
    int done = 0;
    for (bool ended_phase = false; done < count && !ended_phase; done++) {
      const Copy& copy = queue[done];
      copy.from ? memcpy(copy.to, copy.from, copy.size) : memset(copy.to, 0, copy.size);
      if (!copy.barrier) continue;
      const int phase = copy.barrier->phase;
      copy.barrier->change(copy.arrivals, -copy.announced);
      ended_phase = copy.barrier->phase != phase;
    }
    memmove(queue, queue + done, (count -= done) * sizeof(Copy));
    return done;
  }
} copies;

inline float from_bfloat16(u32 bits) { return __uint_as_float(bits << 16); }

inline u32 to_bfloat16(float value) {
  const u32 bits = __float_as_uint(value);
  return value != value ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

inline float from_float16(u32 bits) {
  const u32 sign = (bits & 0x8000) << 16, size = (bits & 0x7FFF) << 13;
  return size >= 0x0F800000 ? __uint_as_float(sign | size | 0x7F800000) : __uint_as_float(sign | size) * 0x1p112f;
}

inline u32 to_float16(float value) {
  const u32 sign = __float_as_uint(value) >> 16 & 0x8000, size = __float_as_uint(value) & 0x7FFFFFFF;
  if (value != value) return 0x7FFF;
  if (size < 0x38800000) return sign | u32(__builtin_rintf(__uint_as_float(size) * 0x1p24f));  // Subnormal
  return sign | min((size - 0x38000000 + 0xFFF + (size >> 13 & 1)) >> 13, 0x7C00u);
}

inline float from_e4m3(u8 code) {
  return code % 128 == 127 ? __builtin_nanf("")
                           : __uint_as_float(u32(code & 128) << 24 | (code & 127) << 20) * 0x1p120f;
}

// Input k of a row of the operand that `descriptor` describes, in elements of SIZE bytes.
template <int SIZE, int TURNED>
float element(u64 descriptor, int row, int k) {
  const u32 start = (descriptor & 0x3FFF) << 4, strip = (descriptor >> 16 & 0x3FFF) << 4;
  const u32 eight_lines = (descriptor >> 32 & 0x3FFF) << 4, line = TURNED ? k : row;
  const u32 within = TURNED ? row / 64 * strip + row % 64 * SIZE : k * SIZE;
  const u32 address = start + line / 8 * eight_lines + line % 8 * 128 + within;
  const u8* cell = shared + (address ^ (address >> 3 & 0x70));
  return SIZE == 1 ? from_e4m3(*cell) : from_bfloat16(*reinterpret_cast<const u16*>(cell));
}

template <int SIZE, int B_TURNED, class A>
void multiply(float* d, int count, A a, u64 b, bool accumulate) {
  constexpr int K = 32 / SIZE;
  float rows[2][K];
  for (int i = 0; i < 2 * K; i++) rows[i / K][i % K] = a(i / K, i % K);
  for (int column = 0; column < count / 2; column++) {
    float* cell = d + column / 2 * 4 + column % 2;
    double sums[2] = {accumulate ? cell[0] : 0, accumulate ? cell[2] : 0};
    for (int k = 0; k < K; k++) {
      const double value = element<SIZE, B_TURNED>(b, column / 2 * 8 + threadIdx.x % 4 * 2 + column % 2, k);
      sums[0] += rows[0][k] * value, sums[1] += rows[1][k] * value;
    }
    cell[0] = sums[0], cell[2] = sums[1];
  }
}

inline int own_row(int half) { return threadIdx.x % 128 / 32 * 16 + half * 8 + threadIdx.x % 32 / 4; }

}  // namespace emulator

inline void Barrier::arrive_after_copies() { emulator::copies.add({nullptr, nullptr, 0, 1, 0, this}, 1); }

inline void copy_bulk(void* to, const void* from, u32 bytes, Barrier& landed, bool = false) {
  emulator::copies.add({to, from, int(bytes), 0, int(bytes), &landed}, 16);
}

template <int CLUSTER_SIZE>
void copy_to_cluster(void* to, const void* from, u32 bytes, Barrier& landed) {
  using emulator::in_block;
  for (int i = 0; i < CLUSTER_SIZE; i++)
    copy_bulk(in_block(i, static_cast<u8*>(to)), from, bytes, *in_block(i, &landed));
}

inline void copy_to_block(u32 block, void* to, const void* from, u32 bytes, Barrier& landed) {
  copy_bulk(emulator::in_block(block, static_cast<u8*>(to)), from, bytes, *emulator::in_block(block, &landed));
}

template <class T>
void send_to(u32 block, void* to, T value, Barrier& landed) {
  using emulator::in_block;
  emulator::require(u64(to) % sizeof value == 0, "a store is misaligned");
  emulator::require(shared_address(to) + sizeof value <= emulator::shared_bytes, "a store overruns shared memory");
  memcpy(in_block(block, static_cast<u8*>(to)), &value, sizeof value);
  in_block(block, &landed)->change(0, -int{sizeof value});
}

struct alignas(64) TensorMap {  // As __init__.py packs it.
  u8* data;
  i64 row_bytes, num_rows, num_groups, row_stride, group_stride, box_rows, unused[9];

  // Each 16 bytes of a box in shared memory, and their place in the tensor or null.
  template <class F>
  void for_each_chunk(const void* box, int byte, int row, int group, F visit) const {
    emulator::require((u64(data) | row_bytes | row_stride | group_stride | byte) % 16 == 0 && u64(box) % 1024 == 0,
                      "a box is misaligned");
    for (int i = 0; i < box_rows * 8; i++) {
      const int line = row + i / 8, at = byte + i % 8 * 16;
      const bool inside = group < num_groups && line < num_rows && at < row_bytes;
      visit((u8*)box + (i ^ i / 8 % 8) * 16, inside ? data + group * group_stride + line * row_stride + at : nullptr);
    }
  }
};

inline void load_box(void* to, const TensorMap& map, int byte, int row, int group, Barrier& landed) {
  map.for_each_chunk(to, byte, row, group, [&](u8* chunk, u8* place) { copy_bulk(chunk, place, 16, landed); });
}

namespace emulator {

// Each thread's stores, which read their shared memory only when they are waited for.
static struct {
  struct {
    const TensorMap* map;
    int byte, row, group;
    const void* from;
  } queue[8];
  int count;
} boxes[MAX_THREADS];

}  // namespace emulator

inline void store_box(const TensorMap& map, int byte, int row, int group, const void* from) {
  auto& own = emulator::boxes[emulator::self];
  emulator::require(own.count < 8, "too many stores in flight");
  own.queue[own.count++] = {&map, byte, row, group, from};
}

template <int PENDING>
void await_boxes_read() {
  for (auto& own = emulator::boxes[emulator::self]; own.count > PENDING;) {
    const auto [map, byte, row, group, from] = own.queue[0];
    map->for_each_chunk(from, byte, row, group, [](u8* chunk, u8* place) { place&& memcpy(place, chunk, 16); });
    memmove(own.queue, own.queue + 1, --own.count * sizeof own.queue[0]);
  }
}

inline void prefetch_line(const void*) {}

inline void prefetch_bulk(const void* from, u32 bytes) {
  emulator::require((u64(from) | bytes) % 16 == 0, "a prefetch is misaligned");
}

template <int BYTES>
void copy_async(void* to, const void* from, bool present = true) {
  emulator::copies.add({to, present ? from : nullptr, BYTES, 0, 0, nullptr}, BYTES);
}

inline void copy_async_each(int count, void* to, int to_step, const void* from, int from_step, bool present, bool) {
  __syncwarp();
  for (int i = 0; i < count; i++)
    copy_async<16>(static_cast<u8*>(to) + i * to_step, static_cast<const u8*>(from) + i * from_step, present);
}

inline void discard_line(void* line) {
  emulator::require(u64(line) % 64 == 0, "a discarded line is misaligned");  // As far as host tensors are aligned.
  memset(line, 0xFF, 128);
}

template <int BYTES>
void store_if(bool wanted, void* to, u32 first, u32 second = 0) {
  const u32 words[2] = {first, second};
  emulator::require(!wanted || u64(to) % BYTES == 0, "a store is misaligned");
  if (wanted) memcpy(to, words, BYTES);
}

inline u32 to_bfloat16s(float low, float high) {
  return emulator::to_bfloat16(low) | emulator::to_bfloat16(high) << 16;
}

inline u32 multiply_bfloat16s(u32 a, u32 b) {
  using emulator::from_bfloat16;
  return to_bfloat16s(from_bfloat16(a) * from_bfloat16(b), from_bfloat16(a >> 16) * from_bfloat16(b >> 16));
}

inline u32 select_bits(u32 mask, u32 chosen, u32 others) { return (chosen & mask) | (others & ~mask); }
inline u32 half_twice(u32 word, int half) { return u16(word >> 16 * half) * 0x10001u; }

inline u32 multiply_add_bfloat16s(u32 a, u32 b, u32 c) {
  using emulator::from_bfloat16;
  return to_bfloat16s(fmaf(from_bfloat16(a), from_bfloat16(b), from_bfloat16(c)),
                      fmaf(from_bfloat16(a >> 16), from_bfloat16(b >> 16), from_bfloat16(c >> 16)));
}

inline u32 to_e4m3s(float low, float high) {
  const auto code = [](float value) -> u32 {
    if (value != value) return 0x7F;
    const u32 sign = __float_as_uint(value) >> 24 & 0x80;
    const float size = min(__builtin_fabsf(value), 448.0f);
    if (size < 0x1p-6f) return sign | u32(__builtin_rintf(size * 0x1p9f));
    const u32 bits = __float_as_uint(size);
    return sign | (((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (120 << 3));
  };
  return code(low) | code(high) << 8;
}

template <int HALF>
u32 extend_bytes(u32 word) {
  return u16(static_cast<signed char>(word >> 16 * HALF)) | u32(static_cast<signed char>(word >> (16 * HALF + 8)))
                                                                << 16;
}

inline u32 to_float16s(float low, float high) { return emulator::to_float16(low) | emulator::to_float16(high) << 16; }

inline u32 multiply_float16s(u32 a, u32 b) {
  using emulator::from_float16;
  return to_float16s(from_float16(a) * from_float16(b), from_float16(a >> 16) * from_float16(b >> 16));
}

inline uint2 e4m3s_to_float16s(u32 word) {
  using emulator::from_e4m3;
  return {to_float16s(from_e4m3(word), from_e4m3(word >> 8)),
          to_float16s(from_e4m3(word >> 16), from_e4m3(word >> 24))};
}

inline void load_turned_fragments(u32 (&words)[4], const void* own) {
  emulator::require(u64(own) % 16 == 0, "a fragment is misaligned");
  const u16* const* lines = emulator::exchange(static_cast<const u16*>(own)) + threadIdx.x % 4 * 2;
  const int value = threadIdx.x % 32 / 4;
  for (int m = 0; m < 4; m++) words[m] = lines[8 * m][value] | u32{lines[8 * m + 1][value]} << 16;
}

inline float2 cosine_and_sine(float angle) { return {__builtin_cosf(angle), __builtin_sinf(angle)}; }
inline float power_of_two(float x) { return __builtin_exp2f(x); }
inline float reciprocal(float x) { return 1 / x; }
inline float minimum(float a, float b) { return a != a || a < b ? a : b; }
inline float maximum(float a, float b) { return a != a || a > b ? a : b; }

template <float VALUE(u32)>
void warp_mma(float (&d)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  using namespace emulator;
  struct Operands {
    u32 a[4], b[2];
  };
  const Operands* lanes = exchange(Operands{{a[0], a[1], a[2], a[3]}, {b0, b1}});
  const int lane = threadIdx.x % 32;
  for (int i = 0; i < 4; i++) {
    double sum = d[i];
    for (int k = 0; k < 16; k++) {
      const u32 left = lanes[lane / 4 * 4 + k % 8 / 2].a[k / 8 * 2 + i / 2];
      const u32 right = lanes[(lane % 4 * 2 + i % 2) * 4 + k % 8 / 2].b[k / 8];
      sum += double{VALUE(left >> k % 2 * 16)} * VALUE(right >> k % 2 * 16);
    }
    d[i] = sum;
  }
}
constexpr auto warp_mma_bf16 = warp_mma<emulator::from_bfloat16>, warp_mma_f16 = warp_mma<emulator::from_float16>;

inline void load_fragments(u32 (&words)[4], const void* own) {
  emulator::require(u64(own) % 16 == 0, "a fragment is misaligned");
  emulator::require(shared_address(own) + 16 <= u32(emulator::shared_bytes), "a fragment lies outside shared memory");
  const uint4* lanes = emulator::exchange(*static_cast<const uint4*>(own));
  for (int m = 0; m < 4; m++) words[m] = (&lanes[8 * m + threadIdx.x % 32 / 4].x)[threadIdx.x % 4];
}

// Products run at once, so a missing `mma_wait` does not show.
inline void mma_fence() {}
inline void mma_commit() {}
template <int PENDING>
void mma_wait() {
  __syncwarp();
}
inline void pin(float&) {}
inline void pin(u32&) {}

template <int A_TURNED = 0, int B_TURNED = 0, int COUNT>
void mma_bf16(float (&d)[COUNT], u64 a, u64 b, bool accumulate) {
  using namespace emulator;
  multiply<2, B_TURNED>(
      d, COUNT, [&](int half, int k) { return element<2, A_TURNED>(a, own_row(half), k); }, b, accumulate);
}

template <int B_TURNED = 0, int COUNT>
void mma_bf16(float (&d)[COUNT], const u32 (&a)[4], u64 b, bool accumulate) {
  using namespace emulator;
  const uint4* quad = exchange(uint4{a[0], a[1], a[2], a[3]}) + threadIdx.x % 32 / 4 * 4;
  const auto input = [&](int half, int k) {
    return from_bfloat16((&quad[k % 8 / 2].x)[k / 8 * 2 + half] >> k % 2 * 16);
  };
  multiply<2, B_TURNED>(d, COUNT, input, b, accumulate);
}

template <int COUNT>
void mma_fp8(float (&d)[COUNT], u64 a, u64 b, bool accumulate) {
  using namespace emulator;
  multiply<1, 0>(d, COUNT, [&](int half, int k) { return element<1, 0>(a, own_row(half), k); }, b, accumulate);
}
