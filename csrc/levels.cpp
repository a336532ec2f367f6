#include "levels.h"

namespace lockstep {

std::vector<Level> supported_levels() {
  std::vector<Level> levels;
#if defined(LOCKSTEP_HAS_AVX512)
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni"))
    levels.push_back({"avx512", avx512::dispatch});
#endif
#if defined(LOCKSTEP_HAS_AVX2)
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))  // Every such processor has F16C.
    levels.push_back({"avx2", avx2::dispatch});
#endif
#if defined(LOCKSTEP_HAS_NEON)
  levels.push_back({"neon", neon::dispatch});
#endif
  levels.push_back({"portable", portable::dispatch});
  return levels;
}

bool has_fast_bfloat16() {
#if defined(LOCKSTEP_HAS_AVX512)
  return __builtin_cpu_is("amd") && __builtin_cpu_supports("avx512bf16");
#else
  return false;
#endif
}

}  // namespace lockstep
