// The builds of the kernels, one for each SIMD level.
#pragma once

#include <vector>

#include "ops.h"
#include "pool.h"

namespace lockstep {

using Dispatch = void(const Op&, Pool&);

// clang-format off
namespace avx512 { Dispatch dispatch; }
namespace avx2 { Dispatch dispatch; }
namespace neon { Dispatch dispatch; }
namespace portable { Dispatch dispatch; }
// clang-format on

struct Level {
  const char* name;
  Dispatch* dispatch;
};

// Those that this processor can run, fastest first.
std::vector<Level> supported_levels();

// Whether AVX-512 multiplies bfloat16s twice as fast as floats. Intel's processors issue that instruction at half rate.
bool has_fast_bfloat16();

}  // namespace lockstep
